// The page's three kinds of chart, as SVG.

import { count, element, words } from "./elements.js";

const WIDTH = 480;
const HEIGHT = 130;
const BASE = HEIGHT - 18;
const TOP = 16;
const LONGEST_GAP_S = 10;

export const OUTCOMES = ["passed", "failed", "platform_fault", "ungraded", "running"];

function chart(description, ...children) {
  const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": description };
  const axis = element("line.axis", { x1: 0, x2: WIDTH, y1: BASE, y2: BASE });
  return element("svg.chart", attributes, axis, ...children);
}

function label(x, y, anchor, text) {
  return element("text", { x, y, "text-anchor": anchor }, text);
}

// One bar that is divided among a job's outcomes.
export function outcomeBar(job) {
  let x = 0;
  const parts = OUTCOMES.filter((name) => job.outcomes[name]).map((name) => {
    const width = (100 * job.outcomes[name]) / job.sandboxes;
    const hint = element("title", {}, `${count(job.outcomes[name])} ${words(name)}`);
    x += width;
    return element(`rect.${name}`, { x: x - width, width, height: 1 }, hint);
  });
  return element("svg.outcomes", { viewBox: "0 0 100 1", preserveAspectRatio: "none" }, parts);
}

// Bars of equal width. Each has a `label`, a `count`, a `tone`, and what to do on a `click`.
export function histogram(description, bars) {
  const most = Math.max(...bars.map((bar) => bar.count));
  const step = WIDTH / bars.length;
  const width = Math.min(step * 0.8, 90);
  const labelEvery = Math.ceil(bars.length / 12);
  return chart(description, bars.map((bar, at) => {
    const height = bar.count && Math.max(2, ((BASE - TOP) * bar.count) / most);
    const middle = (at + 0.5) * step;
    return element("g.bar", { click: bar.click },
      element("title", {}, `${bar.label}: ${count(bar.count)}`),
      element(`rect.${bar.tone}`, { x: middle - width / 2, y: BASE - height, width, height, rx: 2 }),
      bar.count > 0 && labelEvery === 1 && label(middle, BASE - height - 4, "middle", count(bar.count)),
      at % labelEvery === 0 && label(middle, HEIGHT - 4, "middle", bar.label));
  }));
}

// A node's samples, each a time, its sandboxes and its load. The line breaks where some are missing.
export function loadChart(samples) {
  const end = samples.at(-1)[0];
  const start = Math.min(samples[0][0], end - 60);
  const most = Math.max(1, ...samples.map((sample) => sample[1]));
  const line = (share) => samples.map((sample, at) => {
    const x = (WIDTH * (sample[0] - start)) / (end - start);
    const y = BASE - (BASE - TOP) * Math.min(1, share(sample));
    const isJoined = at > 0 && sample[0] - samples[at - 1][0] < LONGEST_GAP_S;
    return `${isJoined ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}h0`;
  }).join("");
  return chart("Sandboxes and load over time",
    element("path.load", { d: line((sample) => sample[2]) }),
    element("path.sandboxes", { d: line((sample) => sample[1] / most) }),
    label(0, 10, "start", `top: ${count(most)} sandboxes, or full load`),
    label(0, HEIGHT - 4, "start", new Date(start * 1000).toLocaleTimeString()),
    label(WIDTH, HEIGHT - 4, "end", new Date(end * 1000).toLocaleTimeString()));
}
