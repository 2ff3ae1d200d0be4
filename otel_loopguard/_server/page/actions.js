// All that changes something: marking a stop right or wrong, stopping a loop and resuming it.

import { byId, html } from "./dom.js";
import * as words from "./words.js";

// The cookie only reads. The token is held in memory, so it goes with the page and no other port is sent it.
let token = "";

const NEEDS_WRITES = "`--allow-writes` or a token";
const note = (text) => html("small", { class: "muted" }, words.withCode(text));
const howToGet = (wish, ...needs) => `To ${wish}, start the server with ${needs.filter(Boolean).join(", and with ")}.`;

export function controlButtons(loop, { isAllowed, canControl }) {
  const isStopped = loop.pending ? loop.pending === "stop" : loop.decision === "stop" && loop.enforced;
  if (isStopped ? loop.reason === "target_met" : loop.status !== "running") return null;
  if (isStopped && !loop.canResume) return note("It has ended, so it cannot be resumed.");
  const needs = [!isAllowed && NEEDS_WRITES, !canControl && "`--redis-url`"];
  if (needs.some(Boolean)) return note(howToGet(isStopped ? "resume it" : "stop it", ...needs));
  if (isStopped) return html("button", { "data-action": "resume" }, "Resume…");
  return html("button", { class: "toned bad", "data-action": "stop" }, "Stop…");
}

export function feedbackButtons(loop, stop, { isAllowed, canMark }) {
  const marked = stop.markedRight != null && (stop.markedRight ? "right" : "wrong");
  const success = loop.success && html("span", { class: "badge good" }, "The run then succeeded");
  const line = (...parts) => html("div", { class: "feedback" }, parts, success);
  if (isAllowed && canMark) {
    const button = (mark) => {
      const attributes = { "data-action": mark, "data-stop": stop.key, "aria-pressed": marked === mark };
      return html("button", attributes, words.capital(mark));
    };
    return line(html("span", {}, "This stop was"), button("right"), button("wrong"));
  }
  const hint = howToGet("mark it right or wrong", !isAllowed && NEEDS_WRITES, !canMark && "`--journal`");
  return line(html("span", { class: "muted" }, marked ? `Marked as ${marked}.` : words.withCode(hint)));
}

/** Gives `{ isDone, message }`, or null if the user thought better of it. */
export async function act(action, loop, stop) {
  const form = newForm(action);
  form?.querySelector(".name").append(words.shortened(loop.orchestratorId));
  const fields = form ? await answerTo(form) : {};
  if (!fields) return null;
  const grants = Object.entries(fields).filter(([, value]) => value !== "");
  const extra = Object.fromEntries(grants.map(([name, value]) => [name, Number(value)]));
  return send(action, { loopId: loop.loopId, stop, extra });
}

async function send(action, body, hasAsked = false) {
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(`actions/${action}`, { method: "POST", headers, body: JSON.stringify(body) }).catch(
    () => null,
  );
  if (!response) return { isDone: false, message: "The server did not answer, so this may not have been done." };
  if (response.status !== 401) return { isDone: response.ok, message: await response.text() };
  const form = newForm("token");
  form.querySelector("[role=alert]").hidden = !hasAsked;
  token = (await answerTo(form))?.token.trim() ?? "";
  return token ? send(action, body, true) : null;
}

const newForm = (name) => byId(`${name}-form`)?.content.firstElementChild.cloneNode(true);

/** Shows the form in the dialog. Gives its fields, or null if it was cancelled. */
async function answerTo(form) {
  const dialog = byId("dialog");
  dialog.replaceChildren(form);
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  form.remove();
  return dialog.returnValue === "yes" ? Object.fromEntries(new FormData(form)) : null;
}
