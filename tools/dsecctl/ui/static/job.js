// The view of one job: its figures, its categories, and the sandboxes in the categories that are chosen.

import { OUTCOMES, histogram, outcomeBar } from "./charts.js";
import {
  address, card, count, duration, element, figure, moment, note, outcomeBadge, reward, table, words,
} from "./elements.js";

const MAX_ERRORS = 6;
const MAX_BARS = 60;

class JobPage {
  constructor(report, chosen) {
    this.report = report;
    this.chosen = chosen;
  }

  // Returns each category of a kind as its value and its count, the largest first.
  categoriesOf(kind) {
    return Object.entries(this.report.categories)
      .filter(([name]) => name.startsWith(`${kind}:`))
      .map(([name, category]) => [name.slice(kind.length + 1), category.count]);
  }

  // Returns the address at which a category is chosen if it is not now, and the other way round.
  toggled(name) {
    const isExclusive = (each) => !each.startsWith("event:") && each.split(":")[0] === name.split(":")[0];
    const others = this.chosen.filter((each) => each !== name && !isExclusive(each));
    return address({ job: this.report.job, category: this.chosen.includes(name) ? others : [...others, name] });
  }

  filter(name, text, size, tone = "") {
    const attributes = { href: this.toggled(name), "aria-current": this.chosen.includes(name) };
    return element(`a.filter.${tone}`, attributes, element("span", {}, text), element("b", {}, count(size)));
  }

  filters(title, kind, most, shown = words) {
    const categories = this.categoriesOf(kind).slice(0, most);
    const links = categories.map(([value, size]) => this.filter(`${kind}:${value}`, shown(value), size));
    return categories.length > 0 && card(title, element("div.filters", {}, links));
  }

  outcomes() {
    const { outcomes, suspects } = this.report;
    const links = OUTCOMES.filter((name) => outcomes[name])
      .map((name) => this.filter(`outcome:${name}`, words(name), outcomes[name], name));
    const first = suspects > 0 && this.filter("suspect", "passed with a suspicious event", suspects, "suspect");
    return element("section.card", {}, outcomeBar(this.report), element("div.chips", {}, first, links));
  }

  bar(name, label, size, tone) {
    return { label, count: size, tone, click: () => location.assign(this.toggled(name)) };
  }

  rewards() {
    const categories = this.categoriesOf("reward").sort((one, other) => one[0] - other[0]);
    if (!categories.length) return false;
    const tone = (value) => (value > 0 ? "passed" : "failed");
    let bars = categories.map(([value, size]) => this.bar(`reward:${value}`, value, size, tone(value)));
    if (bars.length > MAX_BARS) {
      const least = Number(categories[0][0]);
      const step = (categories.at(-1)[0] - least) / MAX_BARS;
      bars = Array.from({ length: MAX_BARS }, (_, at) => (
        { label: reward(least + at * step), count: 0, tone: tone(least + at * step), click: false }));
      for (const [value, size] of categories) bars[Math.min(MAX_BARS - 1, Math.floor((value - least) / step))].count += size;
    }
    return card("Rewards", histogram("How many sandboxes got each reward", bars));
  }

  memory() {
    const sizes = new Map(this.categoriesOf("memory"));
    const bars = Array.from({ length: 10 }, (_, at) => this.bar(
      `memory:${10 * at}`, `<${10 * at + 10}%`.replace("<100", "≥90"), sizes.get(`${10 * at}`) ?? 0,
      at === 9 ? "failed" : "running"));
    return sizes.size > 0 && card("Peak memory, of the limit", histogram("Peak memory", bars));
  }

  calls() {
    const rows = Object.entries(this.report.function_calls).map(([name, size]) => [words(name), count(size)]);
    return rows.length > 0 && card("Function calls", table(["Outcome", "#Calls"], rows));
  }
}

function sandboxRow(summary) {
  const labels = Object.entries(summary.labels).map(([name, value]) => element("span.tag", {}, `${name}=${value}`));
  const events = summary.events.map((name) => element("span.tag.event", {}, words(name)));
  return [
    element("a.id", { href: address({ sandbox: summary.id }) }, summary.id.slice(0, 12)),
    outcomeBadge(summary),
    reward(summary.reward),
    [summary.cause && element("b.cause", {}, words(summary.cause)), events,
      element("span.error", {}, summary.platform_fault ?? summary.grader_fault ?? summary.error)],
    labels,
    summary.ended_at ? duration(summary.ended_at - summary.created_at) : "–",
  ];
}

function draw({ report, sandboxes, limit, may_grow }, chosen) {
  const page = new JobPage(report, chosen);
  const { job } = report;
  const headings = ["Sandbox", "Outcome", "#Reward", "What happened", "Labels", "#Time"];
  const more = may_grow
    ? element("a.button", { href: address({ job, category: chosen, rows: 4 * limit }) }, "Show more")
    : note("`dsecctl job export` lists all the others.");
  const choices = chosen.map((name) => element("a.tag", { href: page.toggled(name), title: "Remove this filter" }, `${name} ×`));
  const graded = (report.outcomes.passed ?? 0) + (report.outcomes.failed ?? 0);
  const content = [
    element("h1", {}, job),
    report.missing_nodes.length > 0 && element("section.why.platform_fault", {},
      element("b", {}, "These nodes are down, and left out"), element("code", {}, report.missing_nodes.join(", "))),
    element("div.figures", {},
      figure(count(report.sandboxes), "sandboxes"),
      graded > 0 && figure(`${((100 * (report.outcomes.passed ?? 0)) / graded).toFixed(1)}%`, "of the graded passed"),
      figure(reward(report.mean_reward), "mean reward"),
      report.sandboxes > 0 && figure(duration(report.waited_s / report.sandboxes), "mean wait for the platform"),
      figure(moment(report.last_at), "last active")),
    report.sandboxes > 0 && page.outcomes(),
    element("div.split", {},
      element("aside", {},
        page.filters("Causes of failure", "cause"), page.filters("Events", "event"),
        page.filters("Commonest errors", "error", MAX_ERRORS, String),
        page.filters("Endings other than a stop", "ending"), page.calls()),
      element("div", {},
        element("div.columns", {}, page.rewards(), page.memory()),
        card(["Rollouts ", choices],
          sandboxes.length ? table(headings, sandboxes.slice(0, limit).map(sandboxRow)) : note("No sandbox matches."),
          sandboxes.length > limit && more))),
  ];
  return { path: [[job, address({ job })]], content };
}

export function jobView(parameters) {
  const chosen = parameters.getAll("category");
  const query = [["name", parameters.get("job")], ["rows", parameters.get("rows") ?? ""], ...chosen.map((x) => ["category", x])];
  const keepsPlace = chosen.length > 0 || parameters.has("rows");
  return { name: "job", query, keepsPlace, draw: (document) => draw(document, chosen) };
}
