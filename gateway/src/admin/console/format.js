// Numbers and times as people read them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const ROUGH = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

/** @param {number} value */
export const whole = (value) => WHOLE.format(value);
/** @param {number} value */
export const rough = (value) => ROUGH.format(value);
/** @param {number} time in milliseconds since 1970 */
export const clock = (time) => CLOCK.format(time);
/** @param {number} seconds */
export const duration = (seconds) => (seconds < 0.9995 ? `${rough(seconds * 1000)} ms` : `${rough(seconds)} s`);

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} size */
export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}
