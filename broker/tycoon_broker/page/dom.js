// Elements are changed in place, so that a live update takes neither the focus nor a selection away.

import { number, printable } from "./text.js";

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function write(element, text) {
  const shown = printable(text);
  if (element.textContent !== shown) element.textContent = shown;
}

/** Keeps one child of `parent` for each item. `create` returns `{element, update(item), close?()}`. */
export function rows(parent, create, keyOf = (_, at) => at) {
  let known = new Map();
  return (items) => {
    const focused = document.activeElement;
    const wanted = new Map(items.map(keyOf).map((key) => [key, known.get(key) ?? create()]));
    for (const [key, row] of known) {
      if (wanted.has(key)) continue;
      row.close?.();
      row.element.remove();
    }
    known = wanted;
    [...wanted.values()].forEach((row, at) => {
      if (parent.children[at] !== row.element) parent.insertBefore(row.element, parent.children[at] ?? null);
      row.update(items[at]);
    });
    if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
  };
}

export function lines(parent) {
  return rows(parent, () => {
    const element = make("li");
    return { element, update: (text) => write(element, text) };
  });
}

/** Returns a function that picks the present page of the items which the search box lets through. */
export function pager(parent, search, perPage, what, redraw) {
  let page = 0;
  const turn = (step) => () => {
    page += step;
    redraw();
  };
  const back = make("button", { type: "button", ariaLabel: `Previous ${what}`, onclick: turn(-1) }, "←");
  const next = make("button", { type: "button", ariaLabel: `Next ${what}`, onclick: turn(1) }, "→");
  const place = make("span", { className: "quiet" });
  parent.append(place, back, next);
  search.oninput = turn(-Infinity);
  return (all, wordsOf, order) => {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const hasAll = (text) => words.every((word) => text.includes(word));
    const items = (words.length ? all.filter((item) => hasAll(wordsOf(item).join(" ").toLowerCase())) : all).sort(order);
    const last = Math.max(0, Math.ceil(items.length / perPage) - 1);
    page = Math.max(0, Math.min(page, last));
    const shown = items.slice(page * perPage, (page + 1) * perPage);
    const range = `${number(page * perPage + 1)}–${number(page * perPage + shown.length)} of ${number(items.length)}`;
    write(place, items.length ? range : `No ${what}${words.length ? " match" : ""}.`);
    back.ariaDisabled = page === 0;
    next.ariaDisabled = page === last;
    back.hidden = next.hidden = last === 0;
    parent.hidden = last === 0 && items.length > 0;
    return shown;
  };
}

/** What is on show is in the address, so that Back and a reload keep it. */
export const place = () => new URLSearchParams(location.hash.slice(1));

export function linkTo(changes) {
  const next = place();
  for (const [key, value] of Object.entries(changes)) value === null ? next.delete(key) : next.set(key, value);
  return `#${next}`;
}
