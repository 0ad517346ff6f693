// The admin token: how it arrives, where it is kept, and the form that asks for it.

import { find, setText } from "./dom.js";

const STORAGE_KEY = "standfast.token";
const form = find("#unlock", HTMLFormElement);
const field = find("#token", HTMLInputElement);
const forgetButton = find("#forget", HTMLButtonElement);

/** @type {string | null} */
let token = null;
/** @type {(hasToken: boolean) => void} */
let notify = () => {};

export const currentToken = () => token;

/** @param {(hasToken: boolean) => void} listener is called now, and at each change */
export function watchToken(listener) {
  notify = listener;
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    offer(field.value.trim());
    form.reset();
    if (token) find("#tenant-filter", HTMLInputElement).focus();
  });
  forgetButton.addEventListener("click", () => {
    keep(null);
    field.focus();
  });
  // A link that is pasted into a tab with the console open does not load the page again.
  addEventListener("hashchange", takeFromFragment);
  if (!takeFromFragment()) keep(withStorage((storage) => storage.getItem(STORAGE_KEY)) ?? null);
}

export function rejectToken() {
  keep(null, "That is not this server's admin token.");
  // Anywhere lower, the tables would push the message off the screen as they fill.
  find("main", HTMLElement).prepend(form);
  scrollTo(0, 0);
  field.focus();
}

function takeFromFragment() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return false;
  history.replaceState(null, "", location.pathname + location.search);
  offer(given);
  return true;
}

/** @param {string} given */
function offer(given) {
  // Anything else cannot be sent in a header, and would look like an outage.
  if (/^[ -~]+$/.test(given)) keep(given);
  else rejectToken();
}

/** @param {string | null} next */
function keep(next, problem = "") {
  token = next;
  withStorage((storage) => (next ? storage.setItem(STORAGE_KEY, next) : storage.removeItem(STORAGE_KEY)));
  form.hidden = next !== null;
  forgetButton.hidden = next === null;
  setText(find("#token-problem", HTMLElement), problem);
  notify(next !== null);
}

/**
 * Where the browser denies storage, the token lasts until the page is left.
 * @template T
 * @param {(storage: Storage) => T} use
 */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return undefined;
  }
}
