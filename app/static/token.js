// Bearer tokens. They last as long as the tab, and are never part of an address.
//
// One given for a write is used only for writes, since it may not reach all that is being read.

import { ask, h, note } from "./dom.js";

const KEYS = { read: "varhouse-token", write: "varhouse-write-token" };
let asking = null;

export const token = (use = "read") =>
  sessionStorage.getItem(KEYS[use]) || sessionStorage.getItem(KEYS.read);

export function keepToken(use, text) {
  if (use === "read") sessionStorage.removeItem(KEYS.write);
  sessionStorage.setItem(KEYS[use], text);
}

export const isAskingForToken = () => asking !== null;

/** What was typed, or null. Requests that are refused together share one prompt. */
export const askForToken = (reason) => (asking ??= prompt(reason).finally(() => (asking = null)));

async function prompt(reason) {
  const field = h("input", {
    type: "password",
    autocomplete: "off",
    pattern: "\\s*[!-~]*\\s*",
    title: "One word of printable ASCII",
  });
  const submitted = await ask(
    "Access token",
    "Use token",
    reason && h("p.problem", {}, reason),
    h("label", {}, "Token", field),
    note("It is kept until this tab closes. Leave it empty to use none."),
  );
  return submitted ? field.value.trim() : null;
}
