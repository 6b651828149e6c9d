// Failed attempts over time, as bars stacked by cause.

import { get, now } from "./api.js";
import { byId, empty, failure, html, onResize, patch, svg } from "./dom.js";
import { Feed } from "./feed.js";
import { CAUSE_IN_WORDS, clock, count, day, duration, moment, plural } from "./format.js";
import { Plot, roundedUp } from "./plot.js";
import { link, route } from "./route.js";

const RANGES = [
  { name: "15m", words: "15 minutes", step: 30, periods: 30 },
  { name: "1h", words: "hour", step: 120, periods: 30 },
  { name: "24h", words: "24 hours", step: 3600, periods: 24 },
  { name: "7d", words: "7 days", step: 6 * 3600, periods: 28 },
  { name: "30d", words: "30 days", step: 24 * 3600, periods: 30 },
];
const DEFAULT_RANGE = RANGES[2];
const CAUSES = Object.keys(CAUSE_IN_WORDS);
const DAY = 24 * 3600;
// The sidecar's periods go by UTC, from which every time zone differs by whole quarters of an hour.
const LONGEST_PERIOD = 900;
const LABEL_WIDTH = 72;

let drawn = null;

const chosenRange = () => RANGES.find(({ name }) => name === route().range) ?? DEFAULT_RANGE;

const feed = new Feed({
  async fetch(signal) {
    const range = chosenRange();
    const starts = startsOf(range);
    const query = { since: starts[0], step: Math.min(range.step, LONGEST_PERIOD) };
    return { range, starts, ...(await get("failures", query, signal)) };
  },
  draw,
  drawError(error) {
    drawn = null;
    patch(byId("chart"), failure(error));
    patch(byId("legend"));
  },
  restMs: 3000,
  maxAgeMs: () => 30_000, // the axis moves on even if nothing happens
});

export const chart = {
  show() {
    const choice = (range) =>
      html("a", { href: link({ range: range.name }), "aria-current": range === chosenRange() }, range.name);
    patch(byId("ranges"), RANGES.map(choice));
    byId("chart-card").hidden = Boolean(route().tool); // it is of all tools
    if (route().tool) chart.stop();
    else if (drawn?.range !== chosenRange()) feed.load();
  },
  tick: (hasChanged) => !route().tool && feed.tick(hasChanged),
  stop() {
    feed.stop();
    drawn = null;
  },
};

onResize(byId("chart"), () => drawn && draw(drawn));

const total = (failures) => failures.reduce((sum, each) => sum + each.count, 0);

/** Pairs of a cause and its number, for those that occur. */
const byCause = (failures) =>
  CAUSES.map((cause) => [cause, total(failures.filter((each) => each.cause === cause))]).filter(([, number]) => number);

function draw(answer) {
  drawn = answer;
  const { range, failures } = answer;
  patch(byId("chart"), failures.length ? chartOf(answer) : empty(`No attempt has failed in the last ${range.words}.`));
  patch(
    byId("legend"),
    byCause(failures).map(causeCount),
    failures.length > 0 && html("li", { class: "aside muted" }, `${duration(range.step)} a bar`),
  );
}

export const causeCount = ([cause, number]) =>
  html("li", { class: `swatch cause-${cause}`, "data-key": cause }, `${cause} `, html("strong", {}, count(number)));

/** When each bar begins. Days begin at the user's midnight, also where the clocks have been changed since. */
function startsOf({ step, periods }) {
  const time = Math.floor(now());
  const today = new Date(time * 1000);
  const intoDay = onTheClock(time) % DAY;
  return Array.from({ length: periods }, (_, index) => {
    const back = (intoDay % step) + (periods - 1 - index) * step;
    if (step <= 3600) return time - back;
    return new Date(today.getFullYear(), today.getMonth(), today.getDate(), 0, 0, intoDay - back).getTime() / 1000;
  });
}

/** Seconds since 1970 as the user's clock would count them. */
const onTheClock = (time) => time - 60 * new Date(time * 1000).getTimezoneOffset();

function chartOf({ range, starts, failures }) {
  const stacks = starts.map((start, index) =>
    byCause(failures.filter((each) => each.start >= start && each.start < (starts[index + 1] ?? Infinity))),
  );
  const highest = Math.max(...stacks.map((parts) => parts.reduce((sum, [, number]) => sum + number, 0)));
  const width = byId("chart").clientWidth;
  const plot = new Plot({ width, slots: range.periods, half: roundedUp(highest / 2), format: count });

  const stack = (parts, index) => {
    let below = 0;
    return parts.map(([cause, number]) => {
      const fate = number === 1 ? CAUSE_IN_WORDS[cause] : CAUSE_IN_WORDS[cause].replace(/^was /, "were ");
      const title = svg("title", {}, `${plural(number, "attempt")} ${fate}, from ${moment(starts[index])}`);
      return plot.bar(index, below, (below += number), { class: `cause-${cause}` }, title);
    });
  };
  const labelEvery = [4, 8, 12].find((periods) => periods * plot.slot >= LABEL_WIDTH) ?? 12;
  const label = (start, index) =>
    (onTheClock(start) / range.step) % labelEvery === 0 &&
    plot.x(index) < width - 20 &&
    plot.label(index, range.step > 3600 ? day(start).slice(5) : clock(start).slice(0, 5));

  const summary = `${plural(total(failures), "failed attempt")} in the last ${range.words}`;
  return plot.around(summary, stacks.map(stack), starts.map(label));
}
