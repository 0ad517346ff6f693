// The server keeps only totals, so the page keeps the last minutes of their changes.

import { add, quantile } from "./metrics.js";

/** @import { Counts, Histogram } from "./metrics.js" */
/** @typedef {{p50: number | null, p99: number | null}} Latency */
/** @typedef {{time: number, firstToken: Latency, gap: Latency, tokensPerSecond: number | null}} Point */

export const KEPT_MS = 5 * 60_000;
/** One second has too few requests for a percentile. */
const LATENCY_WINDOW_MS = 10_000;
const RATE_WINDOW_MS = 3_000;
const NO_LATENCY = { p50: null, p99: null };

export class History {
  /** @type {Point[]} */
  points = [];
  /** @type {{time: number, totals: Counts} | null} */
  #last = null;
  /** @type {{start: number, end: number, counts: Counts}[]} */
  #intervals = [];

  /**
   * @param {number} time
   * @param {Counts} totals
   */
  record(time, totals) {
    const last = this.#last;
    this.#last = { time, totals };
    if (!last || time <= last.time) return;
    this.#intervals = this.#intervals.filter(({ end }) => end > time - LATENCY_WINDOW_MS);
    this.#intervals.push({ start: last.time, end: time, counts: increase(last.totals, totals) });
    const latest = this.#intervals.filter(({ end }) => end > time - RATE_WINDOW_MS);
    this.#push({
      time,
      firstToken: latency(this.#intervals.map(({ counts }) => counts.firstToken)),
      gap: latency(this.#intervals.map(({ counts }) => counts.gap)),
      tokensPerSecond: (latest.reduce((sum, { counts }) => sum + counts.tokens, 0) * 1000) / (time - latest[0].start),
    });
  }

  /** Leaves a hole in the curves. @param {number} time */
  recordOutage(time) {
    [this.#last, this.#intervals] = [null, []];
    this.#push({ time, firstToken: NO_LATENCY, gap: NO_LATENCY, tokensPerSecond: null });
  }

  /** @param {Point} point */
  #push(point) {
    this.points = [...this.points.filter(({ time }) => time >= point.time - KEPT_MS && time < point.time), point];
  }
}

/**
 * A new gateway counts from zero, which shows as some total that has fallen. Its pid would be a worse sign, since
 * that comes in another answer, which may be from another gateway.
 * @param {Counts} before
 * @param {Counts} after
 * @returns {Counts}
 */
function increase(before, after) {
  const [firstToken, gap] = [difference(before.firstToken, after.firstToken), difference(before.gap, after.gap)];
  const tokens = after.tokens - before.tokens;
  const hasRestarted = [tokens, ...firstToken.values(), ...gap.values()].some((change) => change < 0);
  return hasRestarted ? after : { tokens, firstToken, gap };
}

/**
 * @param {Histogram} before
 * @param {Histogram} after
 */
function difference(before, after) {
  const change = new Map(after);
  before.forEach((count, bound) => add(change, bound, -count));
  return change;
}

/** @param {Histogram[]} histograms */
function latency(histograms) {
  /** @type {Histogram} */
  const sum = new Map();
  histograms.forEach((histogram) => histogram.forEach((count, bound) => add(sum, bound, count)));
  return { p50: quantile(sum, 0.5), p99: quantile(sum, 0.99) };
}
