// Chooses the view that the address names, and keeps it up to date.

import { ask, signIn } from "./api.js";
import { element, visible } from "./elements.js";
import { jobView } from "./job.js";
import { overview } from "./overview.js";
import { sandboxView } from "./sandbox.js";

const REFRESH_MS = 2000;

const main = document.querySelector("main");
const problem = document.querySelector("#problem");

// A view has the `name` and the `query` of its document, and `draw`. That returns the `path` for
// the header, the `content`, and whether the document `isFinal`.
function chosenView() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  if (parameters.has("sandbox")) return sandboxView(parameters.get("sandbox"));
  return parameters.has("job") ? jobView(parameters) : overview();
}

// Replaces the content. What the reader has opened or closed stays so.
function show({ path, content }) {
  const wasOpen = new Map([...main.querySelectorAll("details[id]")].map((x) => [x.id, x.open]));
  main.replaceChildren(element("div", {}, content));
  for (const each of main.querySelectorAll("details[id]")) each.open = wasOpen.get(each.id) ?? each.open;
  const links = path.map(([text, href]) => element("a", { href }, text));
  document.querySelector("nav").replaceChildren(...links);
  document.title = visible([path.at(-1)?.[0], "DSec"].filter(Boolean).join(" · "));
}

let current = null;

async function follow() {
  const view = (current = chosenView());
  let shown = null;
  while (view === current) {
    const began = performance.now();
    try {
      const text = await (await ask(view.name, view.query)).text();
      if (view !== current) return;
      problem.hidden = true;
      const isSelecting = shown !== null && !getSelection().isCollapsed;
      if (text !== shown && !isSelecting) {
        const drawn = view.draw(JSON.parse(text));
        if (shown === null && !view.keepsPlace) scrollTo(0, 0);
        show(drawn);
        shown = text;
        if (drawn.isFinal) return;
      }
    } catch (error) {
      if (view !== current) return;
      problem.textContent = visible(error.message);
      problem.hidden = false;
      if (shown === null) main.replaceChildren();
    }
    // A document that is slow to make is asked for more rarely.
    await new Promise((wake) => setTimeout(wake, REFRESH_MS + 4 * (performance.now() - began)));
    while (document.hidden) await new Promise((wake) => setTimeout(wake, REFRESH_MS));
  }
}

await signIn();
addEventListener("hashchange", follow);
follow();
