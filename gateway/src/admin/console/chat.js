// A conversation with a model, streamed through the admin port.

import { Refusal, events, get, request } from "./api.js";
import { element, find } from "./dom.js";
import { counted, duration } from "./format.js";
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
/** The last question and its error, if it failed with no reply. It is not in the conversation. @type {Element[]} */
let failedTurn = [];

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

// The tables above grow and shrink by themselves, which must not move the chat away from someone who is using it.
const cardTop = () => card.getBoundingClientRect().top;
let lastTop = Infinity;
addEventListener("scroll", () => (lastTop = cardTop()));
new ResizeObserver(() => {
  if (lastTop < innerHeight && card.contains(document.activeElement)) scrollBy(0, cardTop() - lastTop);
  lastTop = cardTop();
}).observe(document.body);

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
  const [thoughts, reply, controller] = [new Text(), new Text(), new AbortController()];
  const [asked, answer] = [bubble("user", content), bubble("assistant", reply)];
  answer.ariaBusy = "true";
  failedTurn.forEach((shown) => shown.remove());
  transcript.append(asked, answer);
  transcript.scrollTop = transcript.scrollHeight;
  composer.reset();
  field.focus({ preventScroll: true });
  card.scrollIntoView({ block: "end" });
  setStreaming(controller);

  /** @type {(newThoughts: string, newText: string) => void} */
  const show = (newThoughts, newText) =>
    keepingToTheEnd(() => {
      if (newThoughts && !thoughts.data) answer.prepend(element("p", "thoughts", thoughts));
      thoughts.appendData(newThoughts);
      reply.appendData(newText);
    });
  let [footnote, problem] = ["Stopped", ""];
  try {
    footnote = await stream([...messages, question], show, controller.signal);
  } catch (error) {
    const lost = thoughts.data || reply.data ? "The connection to the server was lost." : "No answer from the server.";
    if (!controller.signal.aborted) problem = error instanceof Refusal ? error.message : lost;
  }
  const notes = [problem ? element("p", "problem", problem) : element("p", "note", footnote)];
  if (problem && !reply.data) {
    failedTurn = [asked, answer];
    field.value = [content, field.value].filter(Boolean).join("\n");
    notes.push(element("p", "note", "Your message is back in the box, to send again."));
  } else {
    messages.push(question);
    if (reply.data) messages.push({ role: "assistant", content: reply.data });
  }
  keepingToTheEnd(() => answer.append(...notes));
  answer.ariaBusy = "false";
  setStreaming(null);
  refreshTenants();
}

/** Joins a question that got no reply to the next, since many templates refuse two in a row. @param {Message[]} all */
function alternating(all) {
  /** @type {Message[]} */
  const messages = [];
  for (const { role, content } of all) {
    const last = messages.at(-1);
    if (last?.role === role) last.content += `\n\n${content}`;
    else messages.push({ role, content });
  }
  return messages;
}

/**
 * Shows the reply as it comes, and returns a summary.
 * @param {Message[]} turns
 * @param {(thoughts: string, text: string) => void} show
 * @param {AbortSignal} signal
 */
async function stream(turns, show, signal) {
  const [model, messages] = [modelChoice.value || undefined, alternating(turns)];
  const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true } });
  const headers = { "Content-Type": "application/json" };
  const start = performance.now();
  const response = await request("v1/chat/completions", { method: "POST", headers, body, signal });
  let [tokens, firstMs, isCut, thoughts, text] = [0, 0, false, "", ""];
  const flush = () => {
    show(thoughts, text);
    thoughts = text = "";
  };
  try {
    for await (const data of events(response)) {
      if (data === "[DONE]") {
        const summary = [counted(tokens, "token"), firstMs && `the first after ${duration(firstMs / 1000)}`];
        return [...summary, isCut && "cut off at the limit"].filter(Boolean).join(", ");
      }
      const { error, choices, usage } = JSON.parse(data);
      if (error) throw new Refusal(error.message);
      const delta = choices[0]?.delta;
      if (delta?.content || delta?.reasoning) {
        firstMs ||= performance.now() - start;
        // Tokens may come faster than the page can be laid out.
        if (!thoughts && !text) requestAnimationFrame(flush);
        thoughts += delta.reasoning ?? "";
        text += delta.content ?? "";
      }
      isCut ||= choices[0]?.finish_reason === "length";
      tokens = usage?.completion_tokens ?? tokens;
    }
  } finally {
    flush();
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
