// Failed attempts over time, as bars stacked by cause.

import { get, now } from "./api.js";
import { byId, empty, failure, html, patch, svg } from "./dom.js";
import { Feed } from "./feed.js";
import { CAUSE_IN_WORDS, clock, count, day, duration, moment, plural } from "./format.js";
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
const HEIGHT = 160;
const TOP = 8;
const BASE = HEIGHT - 22;
const LABEL_WIDTH = 72;

let drawn = null;

const chosenRange = () => RANGES.find(({ name }) => name === route().range) ?? DEFAULT_RANGE;

const feed = new Feed({
  async fetch(signal) {
    const range = chosenRange();
    const since = (Math.floor(now() / range.step) - range.periods + 1) * range.step;
    return { range, since, ...(await get("failures", { since, step: range.step }, signal)) };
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
    if (drawn?.range !== chosenRange()) feed.load();
  },
  tick: (hasChanged) => feed.tick(hasChanged),
  stop() {
    feed.stop();
    drawn = null;
  },
};

// It is drawn at its real size, so that its text does not shrink on a phone.
addEventListener("resize", () => drawn && draw(drawn));

const total = (failures) => failures.reduce((sum, each) => sum + each.count, 0);

function draw(answer) {
  drawn = answer;
  const { range, failures } = answer;
  patch(byId("chart"), failures.length ? plot(answer) : empty(`No attempt has failed in the last ${range.words}.`));
  const entries = CAUSES.map((cause) => [cause, total(failures.filter((each) => each.cause === cause))]);
  patch(
    byId("legend"),
    entries.filter(([, number]) => number).map(causeCount),
    failures.length > 0 && html("li", { class: "aside muted" }, `${duration(range.step)} a bar`),
  );
}

export const causeCount = ([cause, number]) =>
  html("li", { class: `swatch cause-${cause}`, "data-key": cause }, `${cause} `, html("strong", {}, count(number)));

function plot({ range, since, failures }) {
  const starts = Array.from({ length: range.periods }, (_, index) => since + index * range.step);
  const stacks = starts.map((start) => failures.filter((each) => each.start === start));
  const half = roundedUp(Math.max(...stacks.map(total)) / 2);
  const width = byId("chart").clientWidth;
  const left = 12 + 7 * count(2 * half).length;
  const slot = (width - left) / range.periods;
  const y = (number) => BASE - ((BASE - TOP) * number) / (2 * half);

  const level = (number) => [
    svg("line", { x1: left, x2: width, y1: y(number), y2: y(number) }),
    svg("text", { x: left - 8, y: y(number) + 4, "text-anchor": "end" }, count(number)),
  ];
  const stack = (parts, index) => {
    let below = 0;
    return CAUSES.flatMap((cause) => parts.filter((each) => each.cause === cause)).map((part) => {
      const height = y(below) - y((below += part.count));
      const box = { x: left + (index + 0.12) * slot, y: y(below), width: 0.76 * slot, height: Math.max(height, 2) };
      const words = `${plural(part.count, "attempt")} ${CAUSE_IN_WORDS[part.cause]}, from ${moment(part.start)}`;
      return svg("rect", { ...box, rx: 2, class: `cause-${part.cause}` }, svg("title", {}, words));
    });
  };
  const labelEvery = [4, 8, 12].find((periods) => periods * slot >= LABEL_WIDTH) ?? 12;
  const label = (start, index) =>
    (start / range.step) % labelEvery === 0 &&
    left + index * slot < width - 20 &&
    svg(
      "text",
      { x: left + index * slot, y: HEIGHT - 5, "text-anchor": "middle" },
      range.step > 3600 ? day(start).slice(5) : clock(start).slice(0, 5),
    );

  const summary = `${plural(total(failures), "failed attempt")} in the last ${range.words}`;
  return svg(
    "svg",
    { width, height: HEIGHT, role: "img", "aria-label": summary },
    [0, half, 2 * half].map(level),
    stacks.map(stack),
    starts.map(label),
  );
}

/** To a whole number with one significant digit. */
function roundedUp(number) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(number, 1)));
  return Math.max(1, Math.ceil(number / unit)) * unit;
}
