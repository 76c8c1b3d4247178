// The charts: who has held a host's cores or a card, stacked, and a host's price.

import { make, rows, write } from "./dom.js";
import { HISTORY_S, market, now } from "./market.js";
import { number } from "./text.js";
import uPlot from "./uplot/uPlot.esm.js";

const LAYERS = 12;
const OWN_HUE = 220;
const HUES = [162, 34, 272, 352, 190, 85, 12, 50, 315, 130];
const OTHERS = "#8d97a8";
const hues = new Map();
const steps = uPlot.paths.stepped({ align: 1 });

/** An owner has one hue everywhere, and the jobs of one owner in one chart differ in lightness. */
function colour(owner, shade) {
  if (owner === market.account) return `hsl(${OWN_HUE} 85% ${[56, 70, 44][shade % 3]}%)`;
  if (!hues.has(owner)) hues.set(owner, HUES[hues.size % HUES.length]);
  return `hsl(${hues.get(owner)} 58% ${[62, 75, 48][shade % 3]}%)`;
}

const axis = (options) => ({
  stroke: () => getComputedStyle(document.querySelector("th")).color,
  grid: { stroke: "#8884", width: 1 },
  ticks: { show: false },
  font: "12px system-ui",
  ...options,
});
const timeAxis = (options) =>
  axis({
    size: 28,
    space: 110,
    values: (plot, ticks) => {
      const spanS = plot.scales.x.max - plot.scales.x.min;
      const format = { timeStyle: spanS <= HISTORY_S * 2 ? "medium" : "short" };
      return ticks.map((at) => new Date(at * 1000).toLocaleString([], spanS > 2e5 ? { weekday: "short", hour: "numeric" } : format));
    },
    ...options,
  });

function fitted(element, height, options) {
  const plot = new uPlot({ width: 0, height, ...options }, [[]], element);
  const watcher = new ResizeObserver(([{ contentRect }]) => plot.setSize({ width: contentRect.width, height }));
  watcher.observe(element);
  element.style.height = options.legend ? `${height}px` : "";
  const close = () => {
    watcher.disconnect();
    plot.destroy();
  };
  return { plot, close };
}

/** The largest holders, with the account's own at the bottom, and then all others as one. */
function layersOf(samples) {
  const seen = new Map();
  for (const sample of samples) {
    const isNow = sample === samples.at(-1);
    sample.jobs.forEach((job, at) => {
      if (!seen.has(job.job)) seen.set(job.job, { ...job, isOwn: job.owner === market.account, share: 0, peak: 0 });
      const layer = seen.get(job.job);
      layer.peak = Math.max(layer.peak, sample.shares[at]);
      if (isNow) Object.assign(layer, { share: layer.share + sample.shares[at], isNow });
    });
  }
  const all = [...seen.values()].sort((a, b) => !a.isNow - !b.isNow || b.isOwn - a.isOwn || b.peak - a.peak);
  const layers = all.slice(0, LAYERS).sort((a, b) => b.isOwn - a.isOwn || a.job - b.job);
  layers.forEach((layer, at) => {
    layer.colour = colour(layer.owner, layers.slice(0, at).filter(({ owner }) => owner === layer.owner).length);
  });
  return { layers, present: all.filter((layer) => layer.isNow) };
}

/** The top of each layer at each sample, highest first, since each is filled down to the axis. */
function stack(samples, layers) {
  const places = new Map(layers.map((layer, at) => [layer.job, at]));
  const tops = Array.from({ length: LAYERS + 1 }, () => []);
  for (const { jobs, shares } of samples) {
    const parts = tops.map(() => 0);
    jobs.forEach(({ job }, at) => (parts[places.get(job) ?? LAYERS] += shares[at]));
    parts.reduce((below, part, at) => (tops[at].push(below + part), below + part), 0);
  }
  return tops.reverse();
}

function legendRow() {
  const [swatch, label, amount] = [make("i"), make("span", { className: "clip" }), make("span")];
  const element = make("li", {}, swatch, label, amount);
  const update = (row) => {
    swatch.style.background = row.colour ?? OTHERS;
    write(label, row.label);
    write(amount, row.amount);
    label.title = label.textContent;
  };
  return { element, update };
}

/** The legend says in words all that the chart shows of the present. */
export function shareChart({ height, hasAxes, named, format }) {
  const [frame, legend] = [make("div", { className: "plot", ariaHidden: true }), make("ul", { className: "legend" })];
  const showLegend = rows(legend, legendRow);
  let [fills, top] = [[], 1];
  const series = Array.from({ length: LAYERS + 1 }, (_, at) => ({
    paths: (plot, ...rest) => (fills[LAYERS - at] ? steps(plot, ...rest) : null),
    fill: () => fills[LAYERS - at] ?? OTHERS,
    width: 0,
    points: { show: false },
  }));
  const { plot, close } = fitted(frame, height, {
    series: [{}, ...series],
    scales: { y: { range: () => [0, top] } },
    axes: [timeAxis({ show: hasAxes }), axis({ show: hasAxes, size: 46, values: (_, ticks) => ticks.map(format) })],
    padding: hasAxes ? [8, 0, 0, 0] : [0, 0, 0, 0],
    legend: { show: false },
    cursor: { show: false },
  });

  function update(past, capacity) {
    const end = now();
    const recent = past.filter((_, at) => !(past[at + 1]?.at < end - HISTORY_S));
    const { layers, present } = layersOf(recent);
    const samples = [...recent, { ...recent.at(-1), at: end + 0.001 }];
    const tops = stack(samples, layers);
    [fills, top] = [layers.map((layer) => layer.colour), capacity];
    if (layers.length === LAYERS) fills.push(OTHERS);
    plot.setData([samples.map(({ at }) => Math.max(at, end - HISTORY_S)), ...tops]);

    present.sort((a, b) => b.isOwn - a.isOwn || b.share - a.share);
    const rest = present.length > named ? present.splice(named - 1) : [];
    const label = ({ owner, name }) => `${owner} · ${name}`;
    const shown = present.map((layer) => ({ ...layer, label: label(layer), amount: format(layer.share) }));
    const others = rest.reduce((sum, { share }) => sum + share, 0);
    showLegend(rest.length ? [...shown, { label: `${number(rest.length)} more`, amount: format(others), colour: "none" }] : shown);
  }

  return { element: make("div", {}, frame, legend), update, close };
}

export function priceChart(element) {
  const line = { paths: steps, points: { show: false }, value: (_, price) => (price === null ? "" : number(price)) };
  const { plot } = fitted(element, 180, {
    series: [
      {},
      { ...line, label: "Mean", stroke: `hsl(${OWN_HUE} 85% 60%)`, fill: `hsl(${OWN_HUE} 85% 60% / .2)`, width: 2 },
      { ...line, label: "Peak", stroke: "hsl(32 80% 50%)" },
    ],
    scales: { y: { range: (_, __, most) => [0, most * 1.1 || 1] } },
    axes: [timeAxis(), axis({ size: 56, values: (_, ticks) => ticks.map(number) })],
    cursor: { drag: { x: false } },
  });

  /** A host leaves out the minutes in which it was free. */
  return (points, spanS) => {
    const byMinute = new Map(points.map((point) => [point.at, point]));
    const end = Math.floor(Math.max(now(), points.at(-1)?.at ?? 0) / 60) * 60;
    const minutes = Array.from({ length: spanS / 60 + 1 }, (_, at) => end - spanS + at * 60);
    const column = (field) => [...minutes, end].map((at) => byMinute.get(at)?.[field] ?? 0);
    plot.setData([[...minutes, end + 60], column("mean"), column("peak")]);
  };
}
