// Hosts and their cards, a page at a time, and one host in full with its prices.

import { every, get } from "./broker.js";
import { priceChart, shareChart } from "./charts.js";
import { byId, lines, linkTo, make, pager, place, rows, write } from "./dom.js";
import { market, past } from "./market.js";
import { count, list, number, percent, size } from "./text.js";

const PER_PAGE = 12;
const PRICES_MS = 15_000;
const CARD_STATES = { free: "free", held: "held", outside_use: "used outside Tycoon", fault: "failed" };
const names = new Intl.Collator("en", { numeric: true });
const byName = (a, b) => names.compare(a.name, b.name);
const isMine = (host) => (host.isMine ??= host.holders.some(({ owner }) => owner === market.account));
const ORDERS = {
  mine: (a, b) => isMine(b) - isMine(a) || byName(a, b),
  name: byName,
  price: (a, b) => b.price - a.price || byName(a, b),
};
const labelsOf = (host) => Object.entries(host.labels).map((pair) => pair.join("="));
const wordsOf = (host) => [host.state, ...labelsOf(host), ...host.holders.map(({ owner }) => owner)];

function cardPanel(isLarge) {
  const title = make("p", { className: "quiet clip" });
  const chart = shareChart({ height: isLarge ? 110 : 34, hasAxes: isLarge, named: isLarge ? 13 : 2, format: percent });
  const update = ({ host, card }) => {
    const state = CARD_STATES[card.state] ?? (card.price ? `${number(card.price)}/h` : "shared");
    const more = isLarge ? [card.name, `${percent(card.busy)} busy`, card.fault] : [];
    write(title, list(`GPU ${card.index}`, state, ...more));
    title.title = list(card.name, `${size(card.used_bytes)} of ${size(card.mem_bytes)}`);
    chart.update(past(host.name, card.uuid), 1);
  };
  return { element: make("div", {}, title, chart.element), update, close: chart.close };
}

function hostPanel(isLarge) {
  const [link, state, price] = [make("a"), make("span", { className: "clip" }), make("span", { className: "quiet" })];
  const chart = shareChart({ height: isLarge ? 220 : 72, hasAxes: isLarge, named: isLarge ? 13 : 3, format: number });
  const cards = make("div", { className: "cards" });
  const showCards = rows(cards, () => cardPanel(isLarge), ({ card }) => card.uuid);
  const title = make("div", { className: "bar" }, make("h3", { className: "clip" }, link), state, price);
  const update = (host) => {
    write(link, host.name);
    link.href = linkTo({ host: host.name });
    state.dataset.state = host.trouble ? "draining" : host.state;
    write(state, host.trouble ?? (host.state === "up" ? "" : host.state));
    const memory = isLarge && host.mem_held_bytes && `${size(host.mem_held_bytes)} of ${size(host.mem_bytes)} held`;
    const cost = host.state !== "down" && (host.price ? `${number(host.price)}/core-h` : "no charge");
    write(price, list(count(host.cores, "core"), memory, cost));
    chart.update(past(host.name), host.cores);
    showCards(host.cards.map((card) => ({ host, card })));
  };
  const close = () => {
    chart.close();
    showCards([]);
  };
  return { element: make("article", { className: "panel host" }, title, chart.element, cards), update, close };
}

export function hostsView(redraw) {
  const pick = pager(byId("hosts-pages"), byId("hosts-filter"), PER_PAGE, "hosts", redraw);
  const show = rows(byId("hosts-list"), () => hostPanel(false), (host) => host.name);
  byId("hosts-order").onchange = redraw;
  return () => show(pick([...market.hosts.values()], wordsOf, ORDERS[byId("hosts-order").value]));
}

export function hostView() {
  const show = rows(byId("host-now"), () => hostPanel(true), (host) => host.name);
  const [showLabels, showPrices] = [lines(byId("labels")), priceChart(byId("prices"))];
  const readPrices = every(PRICES_MS, async () => {
    const [name, spanS] = [place().get("host"), Number(byId("prices-span").value)];
    if (!name) return;
    try {
      const points = await get(`hosts/${encodeURIComponent(name)}/prices`, { since_s: spanS });
      if (name !== place().get("host")) return;
      const peak = Math.max(0, ...points.map((point) => point.peak));
      byId("prices").hidden = false;
      showPrices(points, spanS);
      write(byId("prices-note"), peak ? `Credits a core-hour, by minute. The peak was ${number(peak)}.` : "It was free all this time.");
    } catch (error) {
      byId("prices").hidden = true;
      write(byId("prices-note"), `No prices can be shown. ${error.detail ?? error.message}`);
    }
  });
  byId("prices-span").onchange = readPrices;
  let shownName = null;
  return () => {
    if (shownName !== place().get("host")) {
      shownName = place().get("host");
      byId("prices").hidden = true;
      write(byId("prices-note"), "…");
      readPrices();
    }
    const host = market.hosts.get(place().get("host"));
    byId("host-back").href = linkTo({ host: null });
    show(host ? [host] : []);
    showLabels(host ? labelsOf(host) : []);
  };
}
