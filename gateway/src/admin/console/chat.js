// A conversation with a model, streamed through the admin port.

import { Refusal, events, get, request } from "./api.js";
import { element, find } from "./dom.js";
import { counted, duration, reason } from "./format.js";
import { refreshTenants } from "./tenants.js";

/** @typedef {{role: "user" | "assistant", content: string}} Message */

const PATIENCE_MS = 10_000;

const card = find("#chat-card", HTMLElement);
const modelChoice = find("#chat-model", HTMLSelectElement);
const transcript = find("#transcript", HTMLElement);
const composer = find("#composer", HTMLFormElement);
const field = find("#message", HTMLTextAreaElement);
const sendButton = find("#send", HTMLButtonElement);
const stopButton = find("#stop", HTMLButtonElement);

/** @type {Message[]} */
let conversation = [];
/** Set while a reply streams. @type {AbortController | null} */
let streaming = null;
/** The served models at the time when the choice was last filled. @type {string | null} */
let offeredFor = null;

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!streaming && field.value.trim()) converse(field.value);
});
field.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
card.addEventListener("keydown", (event) => {
  if (event.key === "Escape") streaming?.abort();
});
stopButton.addEventListener("click", () => {
  streaming?.abort();
  field.focus();
});
find("#clear", HTMLButtonElement).addEventListener("click", () => {
  clear();
  field.focus();
});

/** @param {boolean} isEnabled */
export function enableChat(isEnabled) {
  card.hidden = !isEnabled;
  offeredFor = null;
  if (!isEnabled) clear();
}

/** Asks for the list again only if the status names other models. @param {string[]} served */
export async function offerModels(served) {
  const signature = JSON.stringify(served);
  if (card.hidden || signature === offeredFor) return;
  offeredFor = signature;
  try {
    /** @type {{data: {id: string, dimensions?: number}[]}} */
    const { data } = await (await get("v1/models", PATIENCE_MS)).json();
    const chosen = modelChoice.value;
    const chatting = data.filter(({ dimensions }) => !dimensions);
    modelChoice.replaceChildren(...chatting.map(({ id }) => new Option(id, id, false, id === chosen)));
  } catch {
    // The next status brings another try.
    offeredFor = null;
  }
}

function clear() {
  streaming?.abort();
  conversation = [];
  transcript.replaceChildren();
}

/** @param {string} content */
async function converse(content) {
  // Clearing starts another list, so a reply that it cuts off does not join the next conversation.
  const messages = conversation;
  /** @type {Message} */
  const question = { role: "user", content };
  const [reply, controller] = [new Text(), new AbortController()];
  const answer = bubble("assistant", reply);
  answer.ariaBusy = "true";
  transcript.append(bubble("user", content), answer);
  transcript.scrollTop = transcript.scrollHeight;
  composer.reset();
  field.focus();
  setStreaming(controller);

  let footnote;
  try {
    footnote = element("p", "note", await stream([...messages, question], reply, controller.signal));
  } catch (error) {
    const problem = error instanceof Refusal ? error.message : `No answer from the server: ${reason(error)}`;
    footnote = controller.signal.aborted ? element("p", "note", "Stopped") : element("p", "problem", problem);
  }
  keepingToTheEnd(() => answer.append(footnote));
  answer.ariaBusy = "false";
  // Many templates refuse two questions in a row.
  if (reply.data) messages.push(question, { role: "assistant", content: reply.data });
  setStreaming(null);
  refreshTenants();
}

/**
 * Adds the reply to `text` as it comes, and returns a summary.
 * @param {Message[]} messages
 * @param {Text} text
 * @param {AbortSignal} signal
 */
async function stream(messages, text, signal) {
  const model = modelChoice.value || undefined;
  const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true } });
  const headers = { "Content-Type": "application/json" };
  const start = performance.now();
  const response = await request("v1/chat/completions", { method: "POST", headers, body, signal });
  let [tokens, firstMs, isCut, unshown] = [0, 0, false, ""];
  const showText = () => {
    keepingToTheEnd(() => text.appendData(unshown));
    unshown = "";
  };
  try {
    for await (const data of events(response)) {
      if (data === "[DONE]") {
        const summary = [counted(tokens, "token"), firstMs && `the first after ${duration(firstMs / 1000)}`];
        return [...summary, isCut && "cut off at the limit"].filter(Boolean).join(", ");
      }
      const { error, choices, usage } = JSON.parse(data);
      if (error) throw new Refusal(error.message);
      const piece = choices[0]?.delta.content;
      if (piece) {
        firstMs ||= performance.now() - start;
        // Tokens may come faster than the page can be laid out.
        if (!unshown) requestAnimationFrame(showText);
        unshown += piece;
      }
      isCut ||= choices[0]?.finish_reason === "length";
      tokens = usage?.completion_tokens ?? tokens;
    }
  } finally {
    showText();
  }
  throw new Refusal("The stream ended before the reply did.");
}

/** @param {AbortController | null} controller */
function setStreaming(controller) {
  streaming = controller;
  sendButton.disabled = controller !== null;
  stopButton.disabled = controller === null;
}

/**
 * @param {Message["role"]} role
 * @param {Text | string} content
 */
function bubble(role, content) {
  const made = element("article", role, element("p", "text", content));
  made.ariaLabel = role === "user" ? "You" : "The model";
  return made;
}

/** Follows new text, unless the reader has scrolled back. @param {() => void} change */
function keepingToTheEnd(change) {
  const wasAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 30;
  change();
  if (wasAtEnd) transcript.scrollTop = transcript.scrollHeight;
}
