// Draws the history, with a dashed line at each recovery.

import { element, find } from "./dom.js";
import { clock, duration, rough } from "./format.js";
import { KEPT_MS } from "./history.js";

/** @import { Point } from "./history.js" */
/** @typedef {{time: number, role: string}} Mark */
/** @typedef {{name: string, tone: string, value: (point: Point) => number | null}} Curve */
/** @typedef {{ticks: number[], position: (value: number) => number}} Scale Positions go from 0 to 1. */
/**
 * @typedef {object} Plot
 * @property {string} id
 * @property {Curve[]} curves
 * @property {(values: number[]) => Scale} scale
 * @property {(value: number) => string} format
 */

const MINUTE_MS = 60_000;
const MARGIN = { left: 52, right: 4, top: 8, bottom: 20 };

/** @type {Plot[]} */
const PLOTS = [
  { id: "first-token", curves: percentiles("firstToken"), scale: logarithmic, format: estimate },
  { id: "token-gap", curves: percentiles("gap"), scale: logarithmic, format: estimate },
  {
    id: "throughput",
    curves: [{ name: "generated", tone: "typical", value: (point) => point.tokensPerSecond }],
    scale: linear,
    format: rough,
  },
];

/**
 * @param {Point[]} points
 * @param {Mark[]} marks
 */
export function drawPlots(points, marks) {
  const latest = points.at(-1);
  for (const plot of PLOTS) {
    const keys = plot.curves.map(({ name, tone, value }) => {
      const figure = latest ? value(latest) : null;
      return element("span", `key ${tone}`, `${name} ${figure === null ? "–" : plot.format(figure)}`);
    });
    find(`#${plot.id} .readout`, HTMLElement).replaceChildren(...keys);
    draw(plot, points, marks);
  }
}

/**
 * @param {Plot} plot
 * @param {Point[]} points
 * @param {Mark[]} marks
 */
function draw(plot, points, marks) {
  const canvas = find(`#${plot.id} svg`, SVGSVGElement);
  const [left, right] = [MARGIN.left, canvas.clientWidth - MARGIN.right];
  const [top, bottom] = [MARGIN.top, canvas.clientHeight - MARGIN.bottom];
  // The span grows by whole minutes, so that a page that was just opened is not nearly blank.
  const now = points.at(-1)?.time ?? Date.now();
  const span = Math.min(Math.ceil((now - (points.at(0)?.time ?? now) + 1) / MINUTE_MS) * MINUTE_MS, KEPT_MS);
  const scale = plot.scale(plot.curves.flatMap(({ value }) => points.flatMap((point) => value(point) ?? [])));
  /** @param {number} time */
  const x = (time) => right - ((right - left) * (now - time)) / span;
  /** @param {number} value */
  const y = (value) => bottom - (bottom - top) * scale.position(value);

  const grid = scale.ticks.flatMap((tick) => [
    shape("path", { class: "rule", d: `M${left} ${y(tick)}H${right}` }),
    shape("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, plot.format(tick)),
  ]);
  const ends = [
    shape("text", { x: left, y: bottom + 16 }, `${span / MINUTE_MS} min ago`),
    shape("text", { x: right, y: bottom + 16, "text-anchor": "end" }, "now"),
  ];
  const recoveries = marks
    .filter(({ time }) => time >= now - span)
    .map(({ time, role }) => {
      const title = shape("title", {}, `${role} replaced, seen at ${clock(time)}`);
      return shape("path", { class: "recovery", d: `M${x(time)} ${top}V${bottom}` }, title);
    });
  if (recoveries.length) {
    const middle = (left + right) / 2;
    ends.push(shape("path", { class: "recovery", d: `M${middle - 24} ${bottom + 7}v10` }));
    ends.push(shape("text", { x: middle - 18, y: bottom + 16 }, "recovery"));
  }
  const curves = plot.curves.map(({ tone, value }) => {
    const steps = points.map((point, index) => {
      const figure = value(point);
      if (figure === null) return "";
      const place = `${x(point.time).toFixed(1)} ${y(figure).toFixed(1)}`;
      // A stroke of no length shows a lone point as a dot.
      return index > 0 && value(points[index - 1]) !== null ? `L${place}` : `M${place}h0`;
    });
    return shape("path", { class: `curve ${tone}`, d: steps.join("") });
  });
  canvas.replaceChildren(...grid, ...ends, ...recoveries, ...curves);
}

/**
 * @param {"firstToken" | "gap"} latency
 * @returns {Curve[]}
 */
function percentiles(latency) {
  return [
    { name: "p50", tone: "typical", value: (point) => point[latency].p50 },
    { name: "p99", tone: "tail", value: (point) => point[latency].p99 },
  ];
}

/** The buckets are too wide for a third digit. @param {number} seconds */
function estimate(seconds) {
  return duration(Number(seconds.toPrecision(2)));
}

/**
 * Whole powers of ten, since the tail may be a hundred times the median.
 * @param {number[]} values
 * @returns {Scale}
 */
function logarithmic(values) {
  const powers = (values.length ? values : [0.001, 1]).map(Math.log10);
  const lowest = Math.floor(Math.min(...powers));
  const decades = Math.max(Math.ceil(Math.max(...powers)) - lowest, 1);
  return {
    ticks: Array.from({ length: decades + 1 }, (_, index) => 10 ** (lowest + index)),
    position: (value) => (Math.log10(value) - lowest) / decades,
  };
}

/**
 * @param {number[]} values
 * @returns {Scale}
 */
function linear(values) {
  const highest = Math.max(10, ...values);
  const unit = 10 ** Math.floor(Math.log10(highest));
  const ceiling = Math.ceil(highest / unit) * unit;
  return { ticks: [0, ceiling / 2, ceiling], position: (value) => value / ceiling };
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, String(value)));
  made.append(...children);
  return made;
}
