// Builds the page's elements. All text passes through `visible`, and none is ever parsed as markup.

const SVG_TAGS = new Set(["svg", "rect", "path", "line", "text", "title", "g"]);

// Control characters, and those that would reorder or hide the text around them.
const INVISIBLE = /[^\P{Cc}\n\t]|[\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069]|\p{Cs}/gu;

export function visible(text) {
  return String(text).replaceAll("\r\n", "\n").replace(INVISIBLE, (character) => {
    const code = character.codePointAt(0);
    return code < 32 ? String.fromCodePoint(0x2400 + code) : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

// Makes an element. `name` is a tag, with any classes after dots. Empty children are left out.
export function element(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  made.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(key, value);
    else if (value !== false) made.setAttribute(key, value);
  }
  for (const child of children.flat(2)) {
    if (child instanceof Node) made.append(child);
    else if (child || child === 0) made.append(visible(child));
  }
  return made;
}

// Returns the address of a view. A value that is a list gives its name several times.
export function address(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) =>
    [value].flat().map((each) => [name, each]));
  return `#${new URLSearchParams(pairs)}`;
}

export function card(title, ...children) {
  return element("section.card", {}, element("h2", {}, title), ...children);
}

export function note(text) {
  return element("p.note", {}, text);
}

// Makes a table. A heading that starts with "#" is that of a column of numbers.
export function table(headings, rows) {
  const kinds = headings.map((heading) => (heading.startsWith("#") ? "number" : ""));
  const head = headings.map((text, at) => element(`th.${kinds[at]}`, {}, text.replace("#", "")));
  const body = rows.map((cells) =>
    element("tr", {}, cells.map((cell, at) => element(`td.${kinds[at]}`, {}, cell))));
  return element("div.scrolls", {}, element("table", {},
    element("thead", {}, element("tr", {}, head)), element("tbody", {}, body)));
}

export function figure(value, caption) {
  return element("div.figure", {}, element("b", {}, value), element("span", {}, caption));
}

export function words(name) {
  return name.replaceAll("_", " ");
}

export function outcomeBadge(summary) {
  const kind = summary.is_suspect ? "suspect" : summary.outcome;
  return element(`span.badge.${kind}`, {}, summary.is_suspect ? "passed, suspect" : words(kind));
}

export function count(number) {
  return number.toLocaleString("en");
}

export function reward(value) {
  return value === null ? "–" : String(Number(value.toPrecision(3)));
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function moment(time) {
  return new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
}
