// The chosen tool's latest attempts: the memory that each used, in front of what it asked for.

import { get } from "./api.js";
import { byId, empty, failure, onResize, patch, svg } from "./dom.js";
import { Feed } from "./feed.js";
import { plural, size } from "./format.js";
import { Plot, roundedUp } from "./plot.js";
import { fetchDisplayNames } from "./records.js";
import { link, route } from "./route.js";

const MOST_JOBS = 100;
const FEWEST_SLOTS = 12; // or a single bar would fill the chart

let askedTool = null;
let drawn = null;

const feed = new Feed({
  async fetch(signal) {
    askedTool = route().tool;
    const query = { tool: askedTool, state: ["succeeded", "failed", "paused"], limit: MOST_JOBS };
    const { jobs } = await get("jobs", query, signal);
    const displayNames = await fetchDisplayNames(jobs.map((job) => job.name), signal);
    return jobs.reverse().flatMap((job) => job.attempts.map((attempt) => barOf(job.name, displayNames, attempt)));
  },
  draw,
  drawError(error) {
    drawn = null;
    patch(byId("peaks"), failure(error));
  },
  restMs: 3000,
});

export const peaks = {
  show() {
    byId("peaks-card").hidden = !route().tool;
    if (askedTool === route().tool) return drawn && draw(drawn); // its links carry the filters
    peaks.stop();
    if (route().tool) feed.load();
  },
  tick: (hasChanged) => route().tool && feed.tick(hasChanged),
  stop() {
    feed.stop();
    askedTool = drawn = null;
    patch(byId("peaks"));
  },
};

onResize(byId("peaks"), () => drawn && draw(drawn));

function barOf(name, displayNames, { number, memory_mb, granted, peak_memory_mb, cause }) {
  const request = memory_mb ?? granted?.memory_mb ?? 0;
  const ranOut = cause === "memory";
  // What was measured of one that ran out may be from well before its end.
  const peak = Math.max(peak_memory_mb ?? 0, ranOut ? request : 0);
  const used = ranOut ? "ran out" : peak ? `peak ${size(peak)}` : "not measured";
  const asked = request ? `asked for ${size(request)}` : "no request";
  return { name, request, peak, ranOut, words: `${displayNames.get(name)}, attempt ${number}: ${used}, ${asked}` };
}

function draw(all) {
  drawn = all;
  const bars = all.filter((each) => each.request || each.peak);
  patch(byId("peaks"), bars.length ? chartOf(bars) : empty("No job of this tool has ended with a request or a peak."));
}

function chartOf(bars) {
  const half = Math.max(...bars.flatMap((each) => [each.request, each.peak])) / 2;
  const unit = half >= 1024 ? 1024 : 1;
  const plot = new Plot({
    width: byId("peaks").clientWidth,
    slots: Math.max(bars.length, FEWEST_SLOTS),
    half: roundedUp(half / unit) * unit,
    format: size,
  });
  const pair = ({ name, request, peak, ranOut, words }, index) =>
    svg(
      "a",
      { href: link({ job: name }), tabindex: -1 }, // the keyboard has the list of jobs
      svg("title", {}, words),
      request > 0 && plot.bar(index, 0, request, { class: "request" }),
      peak > 0 && plot.bar(index, 0, peak, { class: ranOut ? "ran-out" : "peak" }),
    );
  const caption = `${plural(bars.length, "attempt")}, the latest job last`;
  return plot.around(`Peak and requested memory of ${caption}`, bars.map(pair), plot.label(0, caption, "start"));
}
