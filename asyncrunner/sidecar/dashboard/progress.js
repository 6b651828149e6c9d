// How far the jobs have come, how long the rest will take, and what they wait for.

import { get } from "./api.js";
import { byId, empty, failure, html, patch, table } from "./dom.js";
import { Feed } from "./feed.js";
import { LIVE_STATES, count, duration, plural, roughly, shortName } from "./format.js";
import { filterLink, route } from "./route.js";
import { currentStatus } from "./status.js";

const ENDED_STATES = ["succeeded", "failed", "cancelled"];
const BAR_STATES = [...ENDED_STATES, "paused", "running"];
const COLUMNS = { Tool: "name", "": "share", Ended: "number", Running: "number", "Usual time": "number" };
const MOST_TOOLS = 50;
const COUNTED_REASONS = 2000; // of each state, by the sidecar

let askedTool = null;
let drawn = null;

const sum = (counts, states = Object.keys(counts)) => states.reduce((total, state) => total + counts[state], 0);
const isAtWork = (counts) => sum(counts, LIVE_STATES) > 0;

const feed = new Feed({
  fetch: (signal) => get("overview", { tool: (askedTool = route().tool) }, signal),
  draw,
  drawError: (error) => patch(byId("progress"), failure(error)),
  restMs: 2000,
  isCostly: true,
  maxAgeMs: () => (isAtWork(currentStatus().counts) ? 5000 : Infinity), // time runs out without an event
});

export const progress = {
  show() {
    if (drawn) draw(drawn); // its links carry the filters
    if (askedTool !== route().tool) feed.load();
  },
  tick: (hasChanged) => feed.tick(hasChanged),
  stop() {
    feed.stop();
    askedTool = null;
  },
};

function draw(overview) {
  const { tools, seconds_left, queued_by_reason, waiting_by_reason } = (drawn = overview);
  const counts = {};
  for (const [state, number] of tools.flatMap((each) => Object.entries(each.counts))) {
    counts[state] = (counts[state] ?? 0) + number;
  }
  if (!sum(counts)) return patch(byId("progress"), empty("Nothing has been submitted."));
  const atWork = tools.filter((each) => isAtWork(each.counts));
  patch(
    byId("progress"),
    html(
      "p",
      { class: "headline" },
      html("strong", {}, `${count(sum(counts, ENDED_STATES))} of ${plural(sum(counts), "job")} ended`),
      html("span", { id: "time-left" }, timeLeft(counts, seconds_left)),
    ),
    bar(counts),
    html(
      "ul",
      { id: "reasons" },
      reasons("queued", queued_by_reason, counts),
      reasons("waiting", waiting_by_reason, counts),
    ),
    atWork.some((each) => each.tool) && table(COLUMNS, atWork.slice(0, MOST_TOOLS).map(row)),
    atWork.length > MOST_TOOLS && html("p", { class: "muted" }, plural(atWork.length - MOST_TOOLS, "more tool")),
  );
}

function timeLeft(counts, seconds) {
  if (!isAtWork(counts)) return counts.paused ? `${count(counts.paused)} paused` : "Nothing is left to run";
  return seconds === null ? "No estimate of the time left yet" : `About ${roughly(seconds)} left`;
}

function bar(counts) {
  const part = (state) =>
    html("span", {
      class: `is-${state}`,
      title: `${count(counts[state])} ${state}`,
      style: `width: ${(100 * counts[state]) / sum(counts)}%`,
    });
  return html("div", { class: "bar" }, BAR_STATES.filter((state) => counts[state]).map(part));
}

function reasons(state, numbers, counts) {
  const atLeast = counts[state] > COUNTED_REASONS ? "at least " : "";
  const line = ([why, number]) =>
    html("li", {}, html("strong", {}, `${atLeast}${count(number)} `), why.startsWith(state) ? why : `${state}: ${why}`);
  return Object.entries(numbers).map(line);
}

function row({ tool, counts, typical_s, longest_running_s }) {
  const longest = longest_running_s !== null && ` (up to ${duration(longest_running_s)})`;
  return html(
    "tr",
    { "data-key": tool },
    html("td", { class: "name" }, tool ? html("a", { href: filterLink({ tool }) }, shortName(tool)) : "(none)"),
    html("td", { class: "share" }, bar(counts)),
    html("td", { class: "number" }, `${count(sum(counts, ENDED_STATES))} of ${count(sum(counts))}`),
    html("td", { class: "number" }, count(counts.running), html("span", { class: "muted longest" }, longest)),
    html("td", { class: "number" }, typical_s === null ? "–" : duration(typical_s)),
  );
}
