// Tenants, their limits and their use. There may be 100,000, so only the first few get a row.

import { get, reason } from "./api.js";
import { cell, element, fillTable, find, gauge, isolated, muted, numberCell, proseCell, setText } from "./dom.js";
import { counted, rough, whole } from "./format.js";

/**
 * @typedef {object} Terms
 * @property {string} name
 * @property {number} weight
 * @property {number | null} requests_per_minute
 * @property {number | null} tokens_per_minute
 * @property {number | null} max_concurrent
 * @property {number | null} tokens_per_month
 * @property {string[] | null} models
 * @property {boolean} suspended
 * @property {boolean} dedicated
 */
/** @typedef {{requests: number, prompt_tokens: number, completion_tokens: number}} Usage */
/**
 * @typedef {object} Account
 * @property {string} name
 * @property {Terms} [terms]
 * @property {number} requestsToday
 * @property {number} today Tokens, as is `month`.
 * @property {number} month
 * @property {number} budget The share that is used, or -1 without one, which sorts last.
 */

const ROWS_MAX = 20;
const PATIENCE_MS = 30_000;
const PAUSE_MS = 10_000;
/** The pause grows with the list, so that an open console takes little from the streams. */
const PAUSE_MS_PER_TENANT = 5;
const BUILT_IN = ["(console)", "default"];
const BY_NAME = new Intl.Collator("en", { numeric: true });

const card = find("#tenants-card", HTMLElement);
const filter = find("#tenant-filter", HTMLInputElement);
const order = find("#tenant-order", HTMLSelectElement);
const problem = find("#tenants-problem", HTMLElement);

/** @type {Account[] | null} */
let accounts = null;
/** @type {ReturnType<typeof setTimeout> | undefined} */
let timer;
/** Tells the latest refresh from those that it has overtaken. */
let round = 0;

filter.addEventListener("input", show);
order.addEventListener("change", show);
document.addEventListener("visibilitychange", refreshTenants);

/** @param {boolean} isEnabled */
export function enableTenants(isEnabled) {
  card.hidden = !isEnabled;
  accounts = null;
  setText(problem, "");
  show();
  refreshTenants();
}

export async function refreshTenants() {
  const ownRound = ++round;
  clearTimeout(timer);
  if (card.hidden || document.hidden) return;
  const outcome = await readAccounts().catch(reason);
  if (ownRound !== round) return;
  if (typeof outcome !== "string") accounts = outcome;
  setText(problem, typeof outcome === "string" ? `The tenants could not be read: ${outcome}` : "");
  show();
  timer = setTimeout(refreshTenants, Math.max(PAUSE_MS, PAUSE_MS_PER_TENANT * (accounts?.length ?? 0)));
}

/** @returns {Promise<Account[]>} */
async function readAccounts() {
  const day = new Date().toISOString().slice(0, "YYYY-MM-DD".length);
  /** @type {{tenants: Terms[]}} */
  const { tenants } = await (await get("admin/tenants", PATIENCE_MS)).json();
  const [today, month] = [await readUsage(day), await readUsage(day.replace(/\d+$/, "01"))];
  const termsByName = new Map(tenants.map((terms) => [terms.name, terms]));
  // The ledger also has those that are deleted or built in.
  return [...new Set([...termsByName.keys(), ...month.keys()])].sort(BY_NAME.compare).map((name) => {
    const terms = termsByName.get(name);
    return {
      name,
      terms,
      requestsToday: today.get(name)?.requests ?? 0,
      today: tokens(today.get(name)),
      month: tokens(month.get(name)),
      budget: terms?.tokens_per_month ? tokens(month.get(name)) / terms.tokens_per_month : -1,
    };
  });
}

/**
 * A map, since a tenant may be called `constructor`.
 * @param {string} since
 * @returns {Promise<Map<string, Usage>>}
 */
async function readUsage(since) {
  const { tenants } = await (await get(`admin/usage?since=${since}`, PATIENCE_MS)).json();
  return new Map(Object.entries(tenants));
}

/** @param {Usage} [usage] */
const tokens = (usage) => (usage ? usage.prompt_tokens + usage.completion_tokens : 0);

function show() {
  const wanted = filter.value.trim().toLowerCase();
  const matches = (accounts ?? []).filter(({ name }) => name.toLowerCase().includes(wanted));
  const key = /** @type {"month" | "today" | "budget" | "name"} */ (order.value);
  if (key !== "name") matches.sort((a, b) => b[key] - a[key]);
  const rows = matches.slice(0, ROWS_MAX).map(row);
  const absence = wanted ? "No name matches." : "There are none yet. Add one with standfast tenant.";
  fillTable("#tenants", rows, accounts ? absence : "Loading…");
  const extent = `${rows.length} of ${counted(matches.length, wanted ? "matching tenant" : "tenant")}.`;
  const note = `${extent} Tokens of prompts and replies count when a request ends. Days are in UTC.`;
  setText(find("#tenants-note", HTMLElement), rows.length ? note : "");
}

/** @param {Account} account */
function row({ name, terms, requestsToday, today, month, budget }) {
  const origin = BUILT_IN.includes(name) ? "built in" : "deleted";
  const tags = terms ? [terms.suspended && "suspended", terms.dedicated && "dedicated"] : [origin];
  const allowed = terms?.tokens_per_month;
  return [
    proseCell(isolated(name), ...tags.flatMap((tag) => (tag ? element("span", "tag", tag) : []))),
    proseCell((terms && limits(terms)) || muted("none")),
    numberCell(whole(requestsToday)),
    numberCell(whole(today)),
    numberCell(whole(month)),
    allowed ? cell(...gauge(budget, "Budget used"), muted(` of ${rough(allowed)}`)) : cell(muted("none")),
  ];
}

/** @param {Terms} terms */
function limits({ weight, requests_per_minute, tokens_per_minute, max_concurrent, models }) {
  const parts = [
    requests_per_minute && `${counted(requests_per_minute, "request")}/min`,
    tokens_per_minute && `${counted(tokens_per_minute, "token")}/min`,
    max_concurrent && `${whole(max_concurrent)} at once`,
    weight !== 1 && `weight ${weight}`,
    models && (models.length === 1 ? `only ${models[0]}` : counted(models.length, "model")),
  ];
  return parts.filter(Boolean).join(", ");
}
