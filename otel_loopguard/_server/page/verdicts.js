// A loop's warnings and stops: what was seen, and what to do if it was wrong.

import { feedbackButtons } from "./actions.js";
import { html } from "./dom.js";
import { hasEvidence, seriesOf } from "./series.js";
import * as words from "./words.js";

export const keyOf = (verdict) => `${verdict.timestamp} ${verdict.decision} ${verdict.reason}`;
const namesWork = ({ explanation }) => explanation && explanation.steps.length + explanation.iterations.length > 0;

/** The verdict whose evidence is marked in the chart and the table: the user's choice, or else the latest. */
export function markedVerdict(loop, chosenKey) {
  const candidates = loop.verdicts.filter(namesWork);
  return candidates.find((verdict) => keyOf(verdict) === chosenKey) ?? candidates.at(-1);
}

/** The change of address that brings a verdict's evidence into view. It is empty if that is in view already. */
export function addressOfEvidence(loop, key) {
  const isHidden = (series) => series.points.length && series.lastEvidence && !hasEvidence(series);
  const hidden = seriesOf(loop, markedVerdict(loop, key)).filter(isHidden);
  return Object.fromEntries(hidden.map((series) => [series.unit, String(series.lastEvidence)]));
}

export function verdictNotes(loop, marked, text, writes) {
  const isStop = ({ decision, reason }) => decision === "stop" && reason !== "target_met";
  const lastStop = loop.verdicts.findLast(isStop);
  const notes = loop.verdicts.toReversed().map((verdict) => {
    const isInView = !Object.keys(addressOfEvidence(loop, keyOf(verdict))).length;
    const place = verdict.iterationNum && `${words.unitOf(loop)} ${verdict.iterationNum}`;
    return note(
      { key: `${loop.loopId} ${keyOf(verdict)}`, tone: words.verdictTone(verdict), title: words.verdictWords(verdict) },
      words.joined(place, words.clock(verdict.timestamp)),
      verdict.message && html("p", {}, verdict.message),
      verdict.excerpt && excerpt(verdict.excerpt),
      verdict.explanation && [
        evidence(verdict.explanation.facts, text),
        namesWork(verdict) && markButton(verdict, verdict === marked && isInView),
        ifWrong(verdict, verdict === lastStop),
      ],
      isStop(verdict) && feedbackButtons(loop, verdict, writes),
    );
  });
  const ending = loop.status === "abandoned" ? abandoned(loop) : loop.cutOffBy && cutOff();
  const all = [ending, ...notes, ...asides(loop)].filter(Boolean);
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

const cutOff = () => note({ tone: "bad", title: "Cut off" }, null, html("p", {}, "A loop around it was stopped."));

function asides({ bestOutputRef, blindSpots }) {
  const unseen = `${words.capital(blindSpots.map(words.spaced).join(", "))}. The program's log gives the cure.`;
  return [
    bestOutputRef && note({ tone: "good", title: "Best output" }, null, html("code", {}, bestOutputRef)),
    blindSpots.length > 0 && note({ tone: "warn", title: "The guard could not see everything" }, null, unseen),
  ];
}

const excerpt = ({ call, result }) =>
  html(
    "dl",
    { class: "evidence excerpt" },
    Object.entries({ Call: call, Result: result }).map(([label, text]) => [
      html("dt", {}, label),
      html("dd", {}, html("code", {}, text)),
    ]),
  );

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

const ifWrong = ({ explanation: { meaning, ifWrong: cure }, change }, isOpen) =>
  html(
    "details",
    { class: "if-wrong", open: isOpen ? "" : null },
    html("summary", {}, "If this was wrong"),
    html("p", { class: "muted" }, words.withCode(meaning)),
    html("p", {}, words.withCode(cure)),
    change && html("p", {}, words.withCode(change.how)),
    change &&
      html(
        "div",
        { class: "policy" },
        html("pre", {}, change.text),
        html("button", { "data-copy": "" }, "Copy"),
      ),
  );

/** Browsers give a clipboard only to HTTPS and to loopback. Elsewhere the lines are left selected. */
export async function copyPolicy(button) {
  const lines = button.previousElementSibling;
  getSelection().selectAllChildren(lines);
  try {
    await navigator.clipboard.writeText(lines.textContent);
    return "Copied.";
  } catch {
    return "The lines are selected. Press Ctrl-C to copy them.";
  }
}
