// The report by tool. It reads every job, so it is fetched only when asked for.

import { get, now } from "./api.js";
import { causeCount } from "./chart.js";
import { byId, empty, failure, html, patch, table } from "./dom.js";
import { Feed } from "./feed.js";
import { clock, count, size } from "./format.js";
import { filterLink } from "./route.js";

const COLUMNS = {
  Tool: "",
  Jobs: "number",
  Failed: "number",
  Requested: "number",
  Peak: "number",
  "Max peak": "number",
  Recommended: "number",
  "Wasted GB-h": "",
  "Failed attempts": "",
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
});

export const report = {
  show() {
    patch(byId("report-time"), "Reading every job…");
    feed.load();
  },
  tick: () => feed.tick(false), // only to make up for a request that got no answer
  stop: () => feed.stop(),
};

byId("report-refresh").addEventListener("click", report.show);

const hours = (amount) => (amount >= 100 ? count(Math.round(amount)) : amount.toFixed(amount < 1 ? 3 : 1));

function row(each) {
  const { tool, wasted_gb_hours: wasted, reserved_gb_hours: reserved } = each;
  const sizes = [each.requested_memory_mb, each.peak_memory_mb, each.max_peak_memory_mb];
  const number = (content) => html("td", { class: "number" }, content);
  const share = html("span", { style: `width: ${reserved && (100 * wasted) / reserved}%` });
  const failures = Object.entries(each.failures).map(causeCount);
  return html(
    "tr",
    { "data-key": tool },
    html("td", { class: "name" }, tool ? html("a", { href: jobsOf(tool), title: tool }, tool) : "(none)"),
    number(count(each.jobs)),
    number(count(each.failed)),
    sizes.map((mib) => number(mib ? size(mib) : "–")),
    number(each.recommended_memory_mb ? html("strong", {}, size(each.recommended_memory_mb)) : "–"),
    html("td", { class: "waste" }, html("div", { class: "track" }, share), `${hours(wasted)} of ${hours(reserved)}`),
    html("td", {}, failures.length ? html("ul", { class: "legend" }, failures) : "–"),
  );
}

function noteOnPeaks({ tool, peaks_at_limit: jobs }) {
  const what = `${tool ?? "(none)"}: ${count(jobs)} of its jobs peaked at the memory limit.`;
  return html("p", {}, `${what} That may be page cache, so it shows only that the limit sufficed.`);
}

const jobsOf = (tool) => filterLink({ tool, state: "", search: "" });
