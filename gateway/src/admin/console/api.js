// Requests to the admin port.

import { currentToken, rejectToken } from "./token.js";

/** An answer with an error in it, as opposed to no answer. */
export class Refusal extends Error {}

/** The server has not taken the token, which is forgotten by now. */
export class WrongToken extends Refusal {}

/**
 * @param {string} path
 * @param {RequestInit} options
 */
export async function request(path, options) {
  const token = currentToken();
  const headers = new Headers(options.headers);
  if (token) headers.set("Authorization", `Bearer ${token}`);
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const isWrongToken = response.status === 401 && token !== null;
  if (isWrongToken && token === currentToken()) rejectToken();
  const answer = await response.json().catch(() => null);
  throw new (isWrongToken ? WrongToken : Refusal)(answer?.error?.message ?? `HTTP status ${response.status}`);
}

/** A browser's own words, such as "Failed to fetch", tell an operator nothing. @param {unknown} error */
export const reason = (error) => (error instanceof Refusal ? error.message : "the server does not answer");

/**
 * A frozen server accepts connections and never answers, so every read has a limit.
 * @param {string} path
 * @param {number} patienceMs
 */
export const get = (path, patienceMs) => request(path, { signal: AbortSignal.timeout(patienceMs) });

/**
 * The data of each server-sent event.
 * @param {Response} response
 */
export async function* events(response) {
  if (!response.body) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines) {
      if (line.startsWith("data:")) yield line.slice("data:".length).trim();
    }
  }
}
