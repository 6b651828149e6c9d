// A log as a terminal would show it: with its colours, and each progress bar as it was last drawn.

import { html, multiline } from "./dom.js";

const CONTROL_SEQUENCE = /\x1b\[(?<numbers>[0-?]*)[ -/]*(?<command>[@-~])/;
// Titles and links, choices of a character set, and a sequence whose end has not come yet.
const IGNORED = /\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][A-Z0-9]|\x1b[78=>]|\x1b(?:\[[0-?]*)?$/;
const PIECE = new RegExp(`${CONTROL_SEQUENCE.source}|${IGNORED.source}|(?<character>[^])`, "gu");
// So that a few bytes cannot make a huge line.
const FARTHEST_COLUMN = 200;

// Those of style.css, which can be read on a light page and a dark one.
const PALETTE = ["grey", "red", "green", "amber", "accent", "violet", "teal", "text"].map((name) => `var(--${name})`);
const STYLE_OF = {
  1: { "font-weight": "bold" },
  2: { opacity: "0.7" },
  3: { "font-style": "italic" },
  4: { "text-decoration": "underline" },
  22: { "font-weight": null, opacity: null },
  23: { "font-style": null },
  24: { "text-decoration": null },
  39: { color: null },
  49: { background: null },
};

/** A span for each stretch of one style. */
export function asOnATerminal(text) {
  const screen = new Screen();
  for (const { groups } of text.matchAll(PIECE)) {
    if (groups.character) screen.write(groups.character);
    else if (groups.command) screen.obey(groups.command, groups.numbers.split(";").map(Number));
  }
  return screen.stretches().map(({ text, css }) => html("span", { style: css }, multiline(text)));
}

class Screen {
  #lines = [[]]; // of cells, with holes where nothing is written
  #row = 0;
  #column = 0;
  #style = {};
  #css = "";

  write(character) {
    if (character === "\n") this.#moveTo(this.#row + 1, 0);
    else if (character === "\r") this.#moveTo(this.#row, 0);
    else if (character === "\b") this.#moveTo(this.#row, this.#column - 1);
    else this.#lines[this.#row][this.#column++] = { character, css: this.#css };
  }

  obey(command, numbers) {
    const steps = numbers[0] || 1;
    if (command === "m") this.#restyle(numbers);
    else if (command === "K") this.#erase(numbers[0]);
    else if (command === "A") this.#moveTo(this.#row - steps, this.#column);
    else if (command === "B") this.#moveTo(Math.min(this.#row + steps, this.#lines.length), this.#column);
    else if (command === "F") this.#moveTo(this.#row - steps, 0);
    else if (command === "G") this.#moveTo(this.#row, Math.min(steps - 1, FARTHEST_COLUMN));
  }

  stretches() {
    const stretches = [];
    const add = ({ character, css } = { character: " ", css: "" }) => {
      if (stretches.at(-1)?.css === css) stretches.at(-1).text += character;
      else stretches.push({ text: character, css });
    };
    this.#lines.forEach((line, row) => {
      if (row > 0) add({ character: "\n", css: "" });
      for (const cell of line) add(cell);
    });
    return stretches;
  }

  #moveTo(row, column) {
    this.#row = Math.max(0, row);
    this.#column = Math.max(0, column);
    this.#lines[this.#row] ??= [];
  }

  /** 0 is from the cursor on, 1 up to it, and 2 the whole line. */
  #erase(part) {
    const line = this.#lines[this.#row];
    if (part === 1) line.fill(undefined, 0, this.#column + 1);
    else line.splice(part === 2 ? 0 : this.#column);
  }

  #restyle(codes) {
    while (codes.length) {
      const code = codes.shift();
      this.#style = code === 0 ? {} : { ...this.#style, ...(STYLE_OF[code] ?? colouring(code, codes)) };
    }
    const given = Object.entries(this.#style).filter(([, value]) => value);
    this.#css = given.map(([property, value]) => `${property}: ${value}`).join("; ");
  }
}

/** 3x and 9x colour the text, and 4x and 10x its background. 38 and 48 take their colour from the `next` codes. */
function colouring(code, next) {
  const [tens, digit] = [Math.floor(code / 10), code % 10];
  if (![3, 4, 9, 10].includes(tens)) return {};
  const colour = digit === 8 ? takeColour(next) : PALETTE[digit];
  if (!colour) return {};
  return [3, 9].includes(tens) ? { color: colour } : { background: `color-mix(in srgb, ${colour} 25%, transparent)` };
}

/** 2 is followed by red, green and blue, and 5 by one of 256 numbers. */
function takeColour(codes) {
  if (codes.shift() === 2) return readable(codes.splice(0, 3));
  const number = codes.shift();
  if (number < 16) return PALETTE[number % 8];
  if (number >= 232) return readable(Array(3).fill(8 + 10 * (number - 232)));
  return readable([36, 6, 1].map((place) => 51 * (Math.floor((number - 16) / place) % 6)));
}

// It was chosen for a background that may not be ours.
const readable = (levels) => `color-mix(in srgb, rgb(${levels.join(" ")}) 60%, var(--text))`;
