// The report by tool. It reads every job, so it is fetched only while it is open.

import { get, now } from "./api.js";
import { causeCount } from "./chart.js";
import { byId, empty, failure, html, patch, table } from "./dom.js";
import { Feed } from "./feed.js";
import { clock, count, shortName, size } from "./format.js";
import { filterLink } from "./route.js";

const COLUMNS = {
  Tool: "name",
  Jobs: "number",
  Failed: "number",
  Requested: "number",
  Peak: "number",
  "Max peak": "number",
  Recommended: "number",
  "Wasted GB-h": "waste",
  "Failed attempts": "causes",
};

const feed = new Feed({
  fetch: (signal) => get("report", {}, signal),
  draw({ tools }) {
    const content = tools.length ? table(COLUMNS, tools.map(row)) : empty("There are no jobs to report on yet.");
    patch(byId("tools"), content, tools.filter((each) => each.peaks_at_limit).map(noteOnPeaks));
    patch(byId("report-time"), `As of ${clock(now())}`);
  },
  drawError(error) {
    patch(byId("tools"), failure(error));
    patch(byId("report-time"));
  },
  restMs: 3000,
  isCostly: true,
});

export const report = {
  show() {
    patch(byId("report-time"), "Reading every job…");
    feed.load();
  },
  tick: (hasChanged) => feed.tick(hasChanged),
  stop: () => feed.stop(),
};

byId("report-refresh").addEventListener("click", report.show);

const hours = (amount) => (amount >= 100 ? count(Math.round(amount)) : amount.toFixed(amount < 1 ? 3 : 1));

function row(each) {
  const { tool, wasted_gb_hours: wasted, reserved_gb_hours: reserved } = each;
  const sizes = [each.requested_memory_mb, each.peak_memory_mb, each.max_peak_memory_mb];
  const share = html("span", { style: `width: ${reserved && (100 * wasted) / reserved}%` });
  const failures = Object.entries(each.failures).map(causeCount);
  const contents = [
    tool ? html("a", { href: jobsOf(tool), title: tool }, shortName(tool)) : "(none)",
    count(each.jobs),
    count(each.failed),
    ...sizes.map((mib) => (mib ? size(mib) : "–")),
    [each.recommended_memory_mb ? html("strong", {}, size(each.recommended_memory_mb)) : "–", needMore(each)],
    [html("div", { class: "track" }, share), `${hours(wasted)} of ${hours(reserved)}`],
    failures.length ? html("ul", { class: "legend" }, failures) : "–",
  ];
  // On a phone there is no row of titles, and each cell shows its own.
  const cell = ([title, kind], index) => html("td", { class: kind, "data-title": title }, contents[index]);
  return html("tr", { "data-key": tool }, Object.entries(COLUMNS).map(cell));
}

function needMore({ jobs_needing_more_memory: jobs }) {
  return jobs ? html("div", {}, `${count(jobs)} ${jobs === 1 ? "needs" : "need"} more`) : "";
}

function noteOnPeaks({ tool, peaks_at_limit: jobs }) {
  const what = `${tool ?? "(none)"}: ${count(jobs)} of its jobs peaked at the memory limit.`;
  return html("p", {}, `${what} That may be page cache, so it shows only that the limit sufficed.`);
}

const jobsOf = (tool) => filterLink({ tool, state: "", search: "" });
