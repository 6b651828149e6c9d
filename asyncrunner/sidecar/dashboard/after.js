// What a job comes after, and how each of those stands.

import { Trouble, get } from "./api.js";
import { badge, byId, failure, html, jobLink, patch } from "./dom.js";
import { Feed } from "./feed.js";
import { count, shortName } from "./format.js";
import { fetchJob, fetchDisplayNames } from "./records.js";
import { filterLink } from "./route.js";

const MOST_ENTRIES = 20; // each takes a request or two
const MOST_TASKS = 6;
const NEED_IN_WORDS = { succeeded: "must succeed", ended: "must end", failed: "must fail" };

let entries = [];

const feed = new Feed({
  async fetch(signal) {
    const found = [];
    for (const entry of entries.slice(0, MOST_ENTRIES)) found.push(await lookUp(entry, signal));
    return { found, displayNames: await fetchDisplayNames(found.flatMap((each) => each.names), signal) };
  },
  draw({ found, displayNames }) {
    const rest = entries.length - found.length;
    patch(
      byId("after"),
      html("ul", {}, found.map((each) => row(each, displayNames))),
      rest > 0 && html("p", { class: "muted" }, `and ${count(rest)} more`),
    );
  },
  drawError: (error) => patch(byId("after"), failure(error)),
  restMs: 2000,
  isCostly: true,
});

export const after = {
  show() {}, // it waits for the job's record
  setJob(record) {
    const wanted = record?.job.after ?? [];
    if (JSON.stringify(wanted) === JSON.stringify(entries)) return;
    entries = wanted;
    byId("job-after").hidden = !entries.length;
    patch(byId("after"));
    if (entries.length) feed.load();
    else feed.stop();
  },
  tick: (hasChanged) => entries.length > 0 && feed.tick(hasChanged),
  stop: () => after.setJob(null),
};

/** An entry names a tool, an array or a job. `names` are the jobs to link to, and `counts` are by state. */
async function lookUp(entry, signal) {
  const [, need = "succeeded", isTool, key] = entry.match(/^(?:(ended|failed):)?(tool:)?(.*)$/s);
  if (isTool) return { need, tool: key, names: [], counts: (await get("status", { tool: key }, signal)).counts };
  const tasks = Object.entries((await get("tasks", { array: key }, signal)).tasks);
  if (!tasks.length) return { need, names: [key], state: await stateOf(key, signal) };
  const counts = {};
  for (const [, state] of tasks) counts[state] = (counts[state] ?? 0) + 1;
  const outstanding = tasks.filter(([, state]) => state !== "succeeded").map(([name]) => name);
  return { need, array: key, names: outstanding.slice(0, MOST_TASKS), counts };
}

async function stateOf(name, signal) {
  try {
    return (await fetchJob(name, signal)).state;
  } catch (error) {
    if (error instanceof Trouble && error.code === "unknown_job") return "forgotten";
    throw error;
  }
}

function row({ need, tool, array, names, state, counts = {} }, displayNames) {
  const tally = ([each, number]) => number > 0 && badge(each, `${count(number)} ${each}`);
  const links = names.map((name) => jobLink(name, displayNames));
  return html(
    "li",
    { class: "names" },
    tool && html("a", { href: filterLink({ tool, state: "", search: "" }) }, `tool ${shortName(tool)}`),
    array && html("strong", {}, `array ${shortName(array)}`),
    state && links,
    html("span", { class: "muted" }, NEED_IN_WORDS[need]),
    state ? badge(state) : [Object.entries(counts).map(tally), links],
  );
}
