// Polls the server, and hands what it says to each part of the page.

import { Refusal, WrongToken, get } from "./api.js";
import { enableChat, offerModels } from "./chat.js";
import { find, setText } from "./dom.js";
import { clock } from "./format.js";
import { History } from "./history.js";
import { parseMetrics } from "./metrics.js";
import { drawPlots } from "./plots.js";
import { Sightings, condition, showStatus } from "./status.js";
import { enableTenants, refreshTenants } from "./tenants.js";
import { watchToken } from "./token.js";

/** @import { Status } from "./status.js" */

const PAUSE_MS = 1_000;
const PATIENCE_MS = 5_000;

const alertLine = find("#alert", HTMLElement);
const history = new History();
const sightings = new Sightings();
/** @type {number | null} */
let lastAnswer = null;

async function poll() {
  const answers = Promise.all([
    get("admin/status", PATIENCE_MS).then((response) => response.json()),
    get("metrics", PATIENCE_MS).then((response) => response.text()),
  ]);
  await answers.then(showAnswers, showOutage).finally(() => setTimeout(poll, PAUSE_MS));
  draw();
}

/** @param {[Status, string]} answers */
function showAnswers([status, metrics]) {
  const { counts, loads } = parseMetrics(metrics);
  lastAnswer = Date.now();
  history.record(lastAnswer, counts);
  sightings.record(lastAnswer, status);
  showStatus(status, loads, sightings);
  offerModels(status.models.filter(({ ready }) => ready).map(({ id }) => id));
  if (document.body.classList.contains("unreachable")) refreshTenants();
  document.body.classList.remove("unreachable");
  showCondition(...condition(status));
}

/** @param {unknown} error */
function showOutage(error) {
  // The next poll goes without it.
  if (error instanceof WrongToken) return;
  history.recordOutage(Date.now());
  document.body.classList.add("unreachable");
  const cause = error instanceof Refusal ? `The server refuses: ${error.message}.` : "The server does not answer.";
  const age = lastAnswer === null ? "" : ` What you see is from ${clock(lastAnswer)}.`;
  showCondition("Unreachable", "bad", `${cause}${age} The console keeps trying.`);
}

/**
 * @param {string} text
 * @param {string} tone
 */
function showCondition(text, tone, explanation = "") {
  const badge = find("#condition", HTMLElement);
  badge.className = `state ${tone}`;
  setText(badge, text);
  alertLine.className = tone;
  alertLine.hidden = !explanation;
  setText(alertLine, explanation);
  document.title = tone === "good" ? "standfast" : `${text} · standfast`;
}

function draw() {
  drawPlots(history.points, [...sightings.marks.values()]);
}

watchToken((hasToken) => {
  enableTenants(hasToken);
  enableChat(hasToken);
});
addEventListener("resize", draw);
draw();
poll();
