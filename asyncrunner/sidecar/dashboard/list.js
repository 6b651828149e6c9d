// The job list: one page at a time, searched and filtered by the sidecar.

import { get, now } from "./api.js";
import { badge, byId, empty, failure, html, jobLink, patch, table } from "./dom.js";
import { Feed } from "./feed.js";
import { clock, commandLine, count, day, moment, shortName, shortened } from "./format.js";
import { fetchDisplayNames } from "./records.js";
import { filterLink, link, route } from "./route.js";
import { reasonOf } from "./status.js";

const PAGE_SIZE = 50;
const TYPING_PAUSE_MS = 150;
const COLUMNS = {
  Name: "name",
  Tool: "tool",
  State: "state",
  Attempts: "attempts number",
  Note: "note",
  Submitted: "submitted number",
};

const searchBox = byId("search");
let typingTimer = null;
let drawnPages = "";

// A cursor leads only onward, so the address keeps those of the pages before.
const cursors = () => route().pages.split("-").filter(Boolean);

const feed = new Feed({
  async fetch(signal) {
    const { state, tool, search } = route();
    const page = await get("jobs", { state, tool, search, cursor: cursors().at(-1), limit: PAGE_SIZE }, signal);
    return { ...page, displayNames: await fetchDisplayNames(page.jobs.map((job) => job.name), signal) };
  },
  draw,
  drawError(error) {
    patch(byId("jobs"), failure(error));
    drawPages(null);
  },
  maxAgeMs: () => 15_000, // why a job waits can change without an event
});

export const list = {
  show() {
    if (typingTimer === null) searchBox.value = route().search;
    patch(byId("filters"), ["state", "tool"].filter((key) => route()[key]).map(filterChip));
    patch(byId("scope"), route().tool && filterChip("tool"));
    feed.load();
  },
  tick: (hasChanged) => feed.tick(hasChanged),
  stop() {
    feed.stop();
    clearTimeout(typingTimer);
    typingTimer = null;
  },
};

searchBox.addEventListener("input", () => {
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => {
    typingTimer = null;
    // Back undoes a whole search, not each of its letters.
    const step = route().search ? "replaceState" : "pushState";
    history[step](null, "", filterLink({ search: searchBox.value }));
    dispatchEvent(new Event("hashchange"));
  }, TYPING_PAUSE_MS);
});

// Or a click on a count would seem to do nothing.
byId("counts").addEventListener("click", ({ target }) => {
  const { top } = byId("list").getBoundingClientRect();
  if (target.closest("a") && top > 0.75 * innerHeight) scrollBy(0, top - 0.5 * innerHeight);
});

function filterChip(key) {
  const attributes = { class: "chip", href: filterLink({ [key]: "" }), title: "Remove this filter", "data-key": key };
  return html("a", attributes, `${key}: ${shortName(route()[key])} ×`);
}

function draw({ jobs, next, displayNames }) {
  patch(byId("jobs"), jobs.length ? table(COLUMNS, jobs.map((job) => row(job, displayNames))) : nothingFound());
  drawPages(next);
  if (drawnPages !== route().pages && byId("list").getBoundingClientRect().top < 0) byId("list").scrollIntoView();
  drawnPages = route().pages;
}

function nothingFound() {
  const { state, tool, search, pages } = route();
  if (!(state || tool || search || pages)) {
    return empty("There are no jobs yet. Submit one with ", html("code", {}, "asyncrunner submit"), ".");
  }
  return empty("No job matches. ", html("a", { href: filterLink({ state: "", tool: "", search: "" }) }, "Show all"));
}

function row(record, displayNames) {
  const { name, tool, state, attempts, job, submitted_at } = record;
  const reason = reasonOf(record);
  const note = shortened(reason ?? commandLine(job), 300);
  const isToday = day(submitted_at) === day(now());
  return html(
    "tr",
    { "data-key": name },
    html("td", { class: "name" }, jobLink(name, displayNames)),
    html("td", { class: "tool" }, tool && html("a", { href: filterLink({ tool }), title: `Only ${tool}` }, tool)),
    html("td", { class: "state" }, badge(state)),
    html("td", { class: "attempts number" }, attempts.length),
    html("td", { class: "note", title: note }, reason ? note : html("code", { class: "muted" }, note)),
    html("td", { class: "submitted number muted", title: moment(submitted_at) }, (isToday ? clock : day)(submitted_at)),
  );
}

function drawPages(next) {
  const before = cursors();
  const turn = (title, pages) => html("a", { class: "button", href: pages && link({ pages: pages.join("-") }) }, title);
  patch(
    byId("pages"),
    (before.length > 0 || next) && [
      html("span", { class: "muted" }, `Page ${count(before.length + 1)}`),
      turn("Newest", before.length > 0 && []),
      turn("Newer", before.length > 0 && before.slice(0, -1)),
      turn("Older", next && [...before, next]),
    ],
  );
}
