// The failed jobs, grouped by what went wrong, each group with its retry.

import { askToRetryGroup } from "./actions.js";
import { get } from "./api.js";
import { byId, failure, html, jobLink, patch } from "./dom.js";
import { Feed } from "./feed.js";
import { count, plural } from "./format.js";
import { fetchDisplayNames } from "./records.js";
import { route } from "./route.js";
import { currentStatus } from "./status.js";

const FIRST_GROUPS = 5;
const MOST_GROUPS = 100;
const FIRST_JOBS = 6;
const MOST_JOBS = 200;

let drawn = null;
let asked = {}; // how things stood when the groups were last asked for
let showsAll = false;
const unfolded = new Set(); // the keys of the groups that show more of their jobs

const keyOf = (group) => `${group.cause} ${group.message}`;
const shownOf = (groups) => groups.slice(0, showsAll ? MOST_GROUPS : FIRST_GROUPS);
const namesIn = (group) => group.jobs.slice(0, unfolded.has(keyOf(group)) ? MOST_JOBS : FIRST_JOBS);

function standing() {
  const { counts, last_event_id } = currentStatus();
  return { tool: route().tool, stopped: `${counts.failed} ${counts.paused}`, event: last_event_id };
}

// It reads every failed job, so it follows their number, and other events only now and then.
const feed = new Feed({
  async fetch(signal) {
    const { tool } = (asked = standing());
    const { groups } = await get("failure-groups", { tool }, signal);
    return { tool, groups, displayNames: await fetchDisplayNames(shownOf(groups).flatMap(namesIn), signal) };
  },
  draw,
  drawError(error) {
    byId("failures").hidden = false;
    patch(byId("groups"), failure(error));
  },
  restMs: 2000,
  isCostly: true,
  maxAgeMs: () => (standing().event === asked.event ? Infinity : 30_000),
});

export const groups = {
  show() {
    if (drawn?.tool !== route().tool) byId("failures").hidden = true;
    else draw(drawn); // its links carry the filters
    if (asked.tool !== route().tool) feed.load();
  },
  tick: () => feed.tick(standing().stopped !== asked.stopped),
  stop() {
    feed.stop();
    asked = {};
  },
};

byId("groups").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  const group = drawn.groups.find((each) => keyOf(each) === target.closest("li")?.dataset.key);
  if (target.name === "retry") return askToRetryGroup(group, drawn.tool, () => feed.load());
  if (group) unfolded.add(keyOf(group));
  else showsAll = true;
  feed.load();
});

function draw(answer) {
  const { groups: all, displayNames } = (drawn = answer);
  const shown = shownOf(all);
  byId("failures").hidden = !all.length;
  patch(
    byId("groups"),
    html("ul", {}, shown.map((group) => row(group, displayNames))),
    more(all.length - shown.length, "group", !showsAll),
  );
}

function row(group, displayNames) {
  const names = namesIn(group);
  return html(
    "li",
    { class: `cause-${group.cause}`, "data-key": keyOf(group) },
    html("strong", { class: "swatch", title: group.cause }, count(group.count)),
    html("code", {}, group.message),
    html("button", { name: "retry" }, "Retry…"),
    html(
      "div",
      { class: "names" },
      names.map((name) => jobLink(name, displayNames)),
      more(group.count - names.length, "job", !unfolded.has(keyOf(group))),
    ),
  );
}

function more(number, noun, canBeShown) {
  if (!number) return null;
  const words = plural(number, `more ${noun}`);
  return canBeShown ? html("button", { class: "link" }, words) : html("span", { class: "muted" }, words);
}
