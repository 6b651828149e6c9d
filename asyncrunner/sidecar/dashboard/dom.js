// Building and updating nodes. Every string becomes a text node, by way of `printable`, so none can act as markup.

import { printable, shortName } from "./format.js";
import { link } from "./route.js";

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const multiline = (text) => new Text(printable(text, "\n\t"));

export const badge = (state, words = state) => html("span", { class: `badge is-${state}` }, words);

/** `displayNames` is from `fetchDisplayNames`. */
export const jobLink = (name, displayNames) =>
  html("a", { href: link({ job: name }), title: name, "data-key": name }, shortName(displayNames.get(name) ?? name));

/** In the next frame, since `redraw` may itself change the size. */
export const onResize = (element, redraw) => new ResizeObserver(() => requestAnimationFrame(redraw)).observe(element);

export const empty = (...words) => html("p", { class: "empty" }, ...words);

export const failure = (error) => html("p", { class: "empty error" }, error.message);

/** `columns` has each title's class. */
export function table(columns, rows) {
  const titles = Object.entries(columns).map(([title, kind]) => html("th", { scope: "col", class: kind }, title));
  return html("table", {}, html("thead", {}, html("tr", {}, titles)), html("tbody", {}, rows));
}

/** From pairs of a label and a value. Those without a value are left out. */
export function facts(pairs) {
  const row = ([label, value]) => html("div", { "data-key": label }, html("dt", {}, label), html("dd", {}, value));
  return html("dl", {}, pairs.filter(([, value]) => value).map(row));
}

/**
 * Gives `parent` these children, but keeps the nodes that it already has, and with them focus, scrolling and
 * selection. Siblings that come and go need a `data-key`.
 */
export function patch(parent, ...children) {
  reconcile(parent, nodes(children));
}

function reconcile(parent, wanted) {
  const unused = [...parent.childNodes];
  const result = wanted.map((node) => {
    const index = unused.findIndex((old) => old.nodeName === node.nodeName && old.dataset?.key === node.dataset?.key);
    return index < 0 ? node : updated(unused.splice(index, 1)[0], node);
  });
  for (const node of unused) node.remove();
  result.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function updated(old, wanted) {
  if (old instanceof Text) {
    if (!wanted.data.startsWith(old.data)) old.data = wanted.data;
    else if (wanted.length > old.length) old.appendData(wanted.data.slice(old.length));
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...wanted.getAttributeNames()])) {
    if (!wanted.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== wanted.getAttribute(name)) setAttribute(old, name, wanted.getAttribute(name));
  }
  reconcile(old, [...wanted.childNodes]);
  return old;
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) setAttribute(element, name, name === "title" ? printable(value) : value);
  }
  element.append(...nodes(children));
  return element;
}

function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value; // the content security policy forbids the attribute
  else element.setAttribute(name, value);
}

const isPresent = (value) => value !== null && value !== undefined && value !== false && value !== "";

function nodes(children) {
  const asNode = (child) => (child instanceof Node ? child : new Text(printable(String(child))));
  return children.flat(Infinity).filter(isPresent).map(asNode);
}
