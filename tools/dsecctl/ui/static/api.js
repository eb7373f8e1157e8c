// Asks the server for documents, with the key that the page has got for its one-time token.

const KEY = "dsec-key";

async function request(path, secret) {
  const response = await fetch(path, { headers: { Authorization: `Bearer ${secret}` } });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

export async function signIn() {
  const token = new URLSearchParams(location.search).get("token");
  if (!token) return;
  history.replaceState(null, "", `/${location.hash}`);
  try {
    localStorage.setItem(KEY, (await (await request("/api/key", token)).json()).key);
  } catch {
    // This browser may be the one that has used the token. If not, the next request says so.
  }
}

export function ask(name, parameters = {}) {
  return request(`/api/${name}?${new URLSearchParams(parameters)}`, localStorage.getItem(KEY));
}
