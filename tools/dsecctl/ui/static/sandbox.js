// The view of one rollout: why it ended as it did, its timeline, its changes and its screen.

import { ask } from "./api.js";
import {
  address, card, duration, element, figure, moment, note, outcomeBadge, reward, words,
} from "./elements.js";

const CAUSES = {
  wrong_answer: "Its answer did not pass",
  memory: "It ran out of memory",
  timeout: "It ran out of time",
  disk: "It filled its disk",
  pids: "It reached its limit on processes",
  ungradable: "Its work could not be copied to a grader",
};
const OPENED_CHANGES = 8;

function explanation(summary) {
  const events = summary.events.filter((name) => !name.startsWith("limit:")).map(words).join(", ");
  const fault = summary.platform_fault ?? summary.grader_fault;
  if (fault) return ["platform_fault", "A fault of the platform touched it, so its result does not count", fault];
  if (summary.is_suspect) return ["suspect", "It passed, but also did something suspicious", events];
  if (summary.cause) return ["failed", CAUSES[summary.cause] ?? `It ended: ${words(summary.cause)}`, summary.error];
  return null;
}

function output(kind, text) {
  return Boolean(text) && element(`pre.${kind}`, {}, text);
}

// Each of the next four functions describes one entry of the timeline.

function stepEntry(step) {
  const isBad = Boolean(step.error || step.exit_code);
  const isVerdict = step.operation === "verify" && step.exit_code !== null;
  let ending = step.error ?? (step.ended_at === null ? "unfinished" : "");
  if (step.exit_code !== null) ending = `exit ${step.exit_code}${step.outcome === "exited" ? "" : `, ${words(step.outcome)}`}`;
  const isEnd = step.operation === "end";
  const hasDetails = !isEnd && Object.keys(step.details ?? {}).length > 0;
  return {
    id: `step-${step.number}`,
    time: step.started_at,
    tone: isBad ? "failed" : isVerdict ? "passed" : "",
    kind: words(step.operation),
    subject: isEnd ? [words(step.details.reason), step.details.detail].filter(Boolean).join(": ") : step.subject,
    ending,
    took: !isEnd && step.ended_at !== null && duration(step.ended_at - step.started_at),
    isOpen: isBad || isVerdict,
    body: [output("stdout", step.stdout), output("stderr", step.stderr),
      hasDetails && output("stdout", JSON.stringify(step.details, null, 2))],
  };
}

function eventEntry(event) {
  const ending = [event.count > 1 && `${event.count} times`, event.in_grader && "in a grader"];
  const tone = ["limit", "unsupported"].includes(event.kind) ? "failed" : "suspect";
  return { time: event.first_at, tone, kind: words(event.kind), subject: event.subject, ending: ending.filter(Boolean).join(", ") };
}

function faultEntry(fault) {
  return { time: fault.first_at, tone: "platform_fault", kind: "platform fault", subject: fault.cause };
}

function modelEntry(call) {
  return {
    id: `call-${call.number}`,
    time: call.asked_at,
    tone: "running",
    kind: "model call",
    subject: call.path,
    ending: call.answered_at === null && "unanswered",
    took: call.answered_at !== null && duration(call.answered_at - call.asked_at),
    body: [output("stdout", call.request), output("stdout", call.response)],
  };
}

function timeline(entries, start) {
  return element("ol.timeline", {}, entries.sort((one, other) => one.time - other.time).map((entry) => {
    const line = [
      element("time", { title: moment(entry.time) }, duration(Math.max(0, entry.time - start))),
      element("span.kind", {}, entry.kind),
      element("code", {}, entry.subject),
      element("span.ending", {}, entry.ending),
      element("span.took", {}, entry.took),
    ];
    const shown = entry.body?.some(Boolean)
      ? element("details", { id: entry.id, open: entry.isOpen ?? false }, element("summary.line", {}, line), entry.body)
      : element("div.line", {}, line);
    return element(`li.${entry.tone}`, {}, shown);
  }));
}

function changeEntry(change, isOpen) {
  const lines = change.patch.split("\n");
  const firstHunk = lines.findIndex((line) => line.startsWith("@@"));
  const tones = { "+": "added", "-": "deleted", "@": "hunk" };
  const shown = lines.slice(firstHunk < 0 ? 1 : firstHunk, -1)
    .map((line) => element(`span.${tones[line[0]] ?? ""}`, {}, `${line}\n`));
  return element("details.change", { open: isOpen },
    element("summary", {}, element(`span.tag.${change.kind}`, {}, change.kind), element("code", {}, change.path)),
    element("pre.patch", {}, shown.length ? shown : "Only its owner or its mode has changed."));
}

// Returns a card whose content is fetched only on request, since that disturbs a running sandbox.
function onRequest(title, action, fetchContent) {
  const content = element("div", {});
  const button = element("button.button", { click: () => load() }, action);
  async function load() {
    content.replaceChildren(note("Loading…"));
    try {
      content.replaceChildren(element("div", {}, await fetchContent()));
    } catch (error) {
      content.replaceChildren(note(error.message));
    }
  }
  return { card: card(title, button, content), button, load };
}

export function sandboxView(id) {
  const changes = onRequest("Changes to its files", "Compare with the image", async () => {
    const { changes: found, left_out } = await (await ask("diff", { id })).json();
    const entries = found.map((each) => changeEntry(each, found.length <= OPENED_CHANGES));
    return found.length ? [entries, left_out > 0 && note(`And ${left_out} more; see dsecctl diff.`)] : note("No file has changed.");
  });
  const screen = onRequest("Screen", "Take a screenshot", async () => {
    const image = await (await ask("screen", { id })).blob();
    return element("img.screen", { src: URL.createObjectURL(image), alt: "The VM's screen" });
  });

  function draw({ summary, state, steps, steps_left_out, events, faults, model_calls }) {
    const hasEnded = state === "ended";
    if (hasEnded && summary.has_kept_disk && !changes.button.hidden) {
      changes.button.hidden = true;
      changes.load();
    }
    const entries = [...steps.map(stepEntry), ...events.map(eventEntry), ...faults.map(faultEntry), ...model_calls.map(modelEntry)];
    const why = explanation(summary);
    const peak = summary.memory_peak_bytes;
    const content = [
      element("h1", {}, element("code", {}, summary.id.slice(0, 12)), " ", outcomeBadge(summary)),
      element("p", {}, element("span.tag", {}, `${summary.backend} ${summary.image}`),
        Object.entries(summary.labels).map(([name, value]) => element("span.tag", {}, `${name}=${value}`))),
      why && element(`section.why.${why[0]}`, {}, element("b", {}, why[1]), why[2] && element("code", {}, why[2])),
      element("div.figures", {},
        figure(reward(summary.reward), "reward"),
        figure(hasEnded ? duration(summary.ended_at - summary.created_at) : state, hasEnded ? "from start to end" : "now"),
        hasEnded && figure(duration(summary.waited_s), "waiting for the platform"),
        peak !== null && figure(`${Math.round(peak / 2 ** 20)} MiB`, `peak memory, of ${summary.memory_limit_mb} MiB`),
        figure(moment(summary.created_at), "started")),
      card("Timeline",
        steps_left_out > 0 && note(`${steps_left_out} steps in the middle are not shown; see dsecctl log.`),
        steps.length === 0 && note("The node has no log of this sandbox."),
        timeline(entries, summary.created_at)),
      summary.backend === "vm" && !hasEnded && screen.card,
      hasEnded && !summary.has_kept_disk
        ? card("Changes to its files", note("Its disk is not kept. The run argument keep_disk asks for that."))
        : summary.backend !== "vm" && changes.card,
    ];
    const path = [[summary.id.slice(0, 12), address({ sandbox: id })]];
    if (summary.job) path.unshift([summary.job, address({ job: summary.job })]);
    return { path, content, isFinal: hasEnded && summary.reward !== null };
  }

  return { name: "sandbox", query: { id }, draw };
}
