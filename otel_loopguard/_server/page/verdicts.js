// A loop's warnings and stops: what was seen, and what to do if it was wrong.

import { feedbackButtons } from "./actions.js";
import { html } from "./dom.js";
import * as words from "./words.js";

export const keyOf = (verdict) => `${verdict.timestamp} ${verdict.decision} ${verdict.reason}`;
const namesWork = ({ explanation }) => explanation && explanation.steps.length + explanation.iterations.length > 0;

/** The verdict whose evidence is marked in the chart and the table: the user's choice, or else the latest. */
export function markedVerdict(loop, chosenKey) {
  const candidates = loop.verdicts.filter(namesWork);
  return candidates.find((verdict) => keyOf(verdict) === chosenKey) ?? candidates.at(-1);
}

export function verdictNotes(loop, marked, text, writes) {
  const lastStop = loop.verdicts.findLast(({ decision, reason }) => decision === "stop" && reason !== "target_met");
  const notes = loop.verdicts.toReversed().map((verdict) => {
    const place = verdict.iterationNum && `${words.unitOf(loop)} ${verdict.iterationNum}`;
    return note(
      { key: `${loop.loopId} ${keyOf(verdict)}`, tone: words.verdictTone(verdict), title: words.verdictWords(verdict) },
      words.joined(place, words.clock(verdict.timestamp)),
      verdict.message && html("p", {}, verdict.message),
      verdict.explanation && [
        evidence(verdict.explanation.facts, text),
        namesWork(verdict) && markButton(verdict, verdict === marked),
        ifWrong(verdict.explanation, verdict === lastStop),
      ],
      verdict === lastStop && feedbackButtons(loop, writes),
    );
  });
  const all = [loop.status === "abandoned" && abandoned(loop), ...notes, ...asides(loop)].filter(Boolean);
  return all.length ? all : html("p", { class: "muted" }, "No warning and no stop.");
}

function note({ key, tone, title }, when, ...body) {
  const heading = html("header", {}, html("strong", { class: "toned" }, title), html("span", { class: "muted" }, when));
  return html("article", { class: `verdict ${tone}`, "data-key": key }, heading, body);
}

function abandoned(loop) {
  const text = `It was last heard of at ${words.clock(loop.updatedAt)}. Its process is gone, or has given it up.`;
  return note({ tone: "lost", title: "Abandoned" }, null, html("p", {}, text));
}

function asides({ bestOutputRef, blindSpots }) {
  const unseen = `${words.capital(blindSpots.map(words.spaced).join(", "))}. The program's log gives the cure.`;
  return [
    bestOutputRef && note({ tone: "good", title: "Best output" }, null, html("code", {}, bestOutputRef)),
    blindSpots.length > 0 && note({ tone: "warn", title: "The guard could not see everything" }, null, unseen),
  ];
}

function evidence(facts, text) {
  const fact = ([label, value]) => [
    html("dt", {}, label),
    html("dd", {}, typeof value === "number" ? text(value) : value),
  ];
  return facts.length > 0 && html("dl", { class: "evidence" }, facts.map(fact));
}

const markButton = (verdict, isMarked) =>
  html(
    "button",
    { class: "link", "data-mark": keyOf(verdict), "aria-pressed": isMarked },
    isMarked ? "Marked in the chart and the table" : "Mark in the chart and the table",
  );

const ifWrong = ({ meaning, ifWrong: cure, policy }, isOpen) =>
  html(
    "details",
    { class: "if-wrong", open: isOpen ? "" : null },
    html("summary", {}, "If this was wrong"),
    html("p", { class: "muted" }, words.withCode(meaning)),
    html("p", {}, words.withCode(cure)),
    policy &&
      html(
        "div",
        { class: "policy" },
        html("pre", {}, policy),
        html("button", { "data-copy": "", title: "Copy these lines for your policy file" }, "Copy"),
      ),
  );

/** Browsers give a clipboard only to HTTPS and to loopback. Elsewhere the lines are left selected. */
export async function copyPolicy(button) {
  const lines = button.previousElementSibling;
  getSelection().selectAllChildren(lines);
  try {
    await navigator.clipboard.writeText(lines.textContent);
    return "Copied. Add the lines to your policy file.";
  } catch {
    return "The lines are selected. Press Ctrl-C to copy them.";
  }
}
