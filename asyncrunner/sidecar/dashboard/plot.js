// The frame that charts share. It is drawn at its real size, so that its text does not shrink on a phone.

import { svg } from "./dom.js";

const HEIGHT = 160;
const TOP = 8;
const BASE = HEIGHT - 22;

/** Room for `slots` bars side by side, on a scale from 0 to twice `half`. `format` words the scale's marks. */
export class Plot {
  constructor({ width, slots, half, format }) {
    this.width = width;
    this.marks = [0, half, 2 * half].map((amount) => [amount, format(amount)]);
    this.left = 12 + 7 * Math.max(...this.marks.map(([, words]) => words.length));
    this.slot = (width - this.left) / slots;
    this.top = 2 * half;
  }

  x(index) {
    return this.left + index * this.slot;
  }

  y(amount) {
    return BASE - ((BASE - TOP) * amount) / this.top;
  }

  bar(index, from, to, attributes, ...children) {
    const height = Math.max(this.y(from) - this.y(to), 2);
    const box = { x: this.x(index + 0.12), y: this.y(to), width: 0.76 * this.slot, height };
    return svg("rect", { ...box, rx: Math.min(2, this.slot / 4), ...attributes }, children);
  }

  label(index, words, anchor = "middle") {
    return svg("text", { x: this.x(index), y: HEIGHT - 5, "text-anchor": anchor }, words);
  }

  around(summary, ...children) {
    const level = ([amount, words]) => [
      svg("line", { x1: this.left, x2: this.width, y1: this.y(amount), y2: this.y(amount) }),
      svg("text", { x: this.left - 8, y: this.y(amount) + 4, "text-anchor": "end" }, words),
    ];
    const attributes = { width: this.width, height: HEIGHT, role: "img", "aria-label": summary };
    return svg("svg", attributes, this.marks.map(level), children);
  }
}

/** To a whole number with one significant digit. */
export function roundedUp(number) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(number, 1)));
  return Math.max(1, Math.ceil(number / unit)) * unit;
}
