// Reads what the console needs from the Prometheus text at /metrics.

/** @typedef {Map<number, number>} Histogram How many values were at most each bound, in seconds. */
/** @typedef {{tokens: number, firstToken: Histogram, gap: Histogram}} Counts Summed over models and tenants. */
/** @typedef {{running: number, waiting: number, pages: number, pagesUsed: number}} Load */

const SAMPLE = /^standfast_(\w+)\{(.*)\} (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;
/** @type {Record<string, keyof Load | undefined>} */
const GAUGES = {
  requests_running: "running",
  requests_waiting: "waiting",
  kv_pages: "pages",
  kv_pages_used: "pagesUsed",
};

/** @param {string} text */
export function parseMetrics(text) {
  /** @type {Counts} */
  const counts = { tokens: 0, firstToken: new Map(), gap: new Map() };
  /** @type {Map<string, Load>} */
  const loads = new Map();
  for (const line of text.split("\n")) {
    const [, name, labels, figure] = SAMPLE.exec(line) ?? [];
    const [value, gauge] = [Number(figure), GAUGES[name]];
    if (name === "completion_tokens_total") counts.tokens += value;
    else if (name === "time_to_first_token_seconds_bucket") add(counts.firstToken, bound(labels), value);
    else if (name === "token_gap_seconds_bucket") add(counts.gap, bound(labels), value);
    else if (gauge) {
      const model = label(labels, "model");
      loads.set(model, { running: 0, waiting: 0, pages: 0, pagesUsed: 0, ...loads.get(model), [gauge]: value });
    }
  }
  return { counts, loads };
}

/**
 * @param {Histogram} histogram
 * @param {number} bound
 * @param {number} count
 */
export function add(histogram, bound, count) {
  histogram.set(bound, (histogram.get(bound) ?? 0) + count);
}

/**
 * Interpolates within a bucket, as Prometheus does. An empty histogram has no quantile.
 * @param {Histogram} histogram
 * @param {number} share
 */
export function quantile(histogram, share) {
  const rank = share * (histogram.get(Infinity) ?? 0);
  if (rank === 0) return null;
  let [lower, below] = [0, 0];
  for (const [upper, count] of [...histogram].sort(([a], [b]) => a - b)) {
    if (upper === Infinity) break;
    if (count >= rank) return lower + ((upper - lower) * (rank - below)) / (count - below);
    [lower, below] = [upper, count];
  }
  return lower;
}

/** @param {string} labels */
const bound = (labels) => Number(label(labels, "le").replace("+Inf", "Infinity"));

/**
 * Goes through the labels in order, since a tenant's name may look like another label.
 * @param {string} labels
 * @param {string} wanted
 */
function label(labels, wanted) {
  const value = [...labels.matchAll(LABEL)].find(([, name]) => name === wanted)?.[2] ?? "";
  return value.replace(/\\(.)/g, (_, escaped) => (escaped === "n" ? "\n" : escaped));
}
