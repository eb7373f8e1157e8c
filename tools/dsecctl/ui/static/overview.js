// The first view: the jobs, and each node's load over time.

import { loadChart, outcomeBar } from "./charts.js";
import { address, card, count, element, moment, note, reward, table } from "./elements.js";

function jobRow(job) {
  const calls = Object.values(job.function_calls).reduce((sum, each) => sum + each, 0);
  return [
    element("a.name", { href: address({ job: job.job }) }, job.job),
    job.sandboxes > 0 && outcomeBar(job),
    count(job.sandboxes),
    count(job.outcomes.failed ?? 0),
    job.suspects ? element("span.badge.suspect", {}, count(job.suspects)) : "0",
    reward(job.mean_reward),
    count(calls),
    moment(job.last_at),
  ];
}

function nodeCard([name, samples]) {
  const [, sandboxes, load] = samples.at(-1);
  const legend = element("p.legend", {},
    element("span.sandboxes", {}, `${count(sandboxes)} sandboxes`),
    element("span.load", {}, `${Math.round(100 * load)}% load`));
  return card(name, legend, loadChart(samples));
}

function draw({ jobs, load }) {
  const headings = ["Job", "Outcomes", "#Sandboxes", "#Failed", "#Suspects", "#Mean reward", "#Function calls", "Last active"];
  const list = jobs.length
    ? table(headings, jobs.map(jobRow))
    : note("There are no jobs yet. A sandbox or a function call joins one with the argument job.");
  const content = [
    element("h1", {}, "Jobs"),
    element("section.card", {}, list),
    element("h1", {}, "Nodes"),
    element("div.columns", {}, Object.entries(load).map(nodeCard)),
  ];
  return { path: [], content };
}

export function overview() {
  return { name: "overview", query: {}, draw };
}
