// The totals, the list of loops and the event stream.

import { html, nothing, svg } from "./dom.js";
import * as words from "./words.js";

/** Each one's label, and its key in the totals. */
const FILTERS = {
  all: ["All", "loops"],
  running: ["Running", "running"],
  stopped: ["Stopped", "stopped"],
  would_stop: ["Would stop", "wouldStop"],
  abandoned: ["Abandoned", "abandoned"],
};

export const bigFigure = (label, value, tone, note) =>
  html(
    "div",
    {},
    html("dt", {}, label),
    html("dd", { class: tone && value !== "0" ? `toned ${tone}` : null }, value, note && html("small", {}, note)),
  );

export function totalFigures(totals) {
  return [
    bigFigure("Running", words.whole(totals.running), "accent"),
    bigFigure("Met their target", words.whole(totals.targetMet), "good"),
    bigFigure("Stopped", words.whole(totals.stopped), "bad"),
    bigFigure("Would stop", words.whole(totals.wouldStop), "observed"),
    bigFigure("Abandoned", words.whole(totals.abandoned), "lost"),
    bigFigure("Tokens", words.compact(totals.tokens)),
    bigFigure("Cost", words.dollars(totals.costUsd) ?? words.UNKNOWN),
  ];
}

export const filterTabs = (totals, found, chosen) =>
  Object.entries(FILTERS).map(([name, [label, key]]) => {
    const count = words.whole(found ? found[name] : totals[key]);
    return html("button", { "data-filter": name, "aria-pressed": name === chosen }, `${label} ${count}`);
  });

export const loopRows = (loops, selected, now) =>
  loops.length ? loops.map((loop) => loopRow(loop, selected, now)) : nothing("No loop fits.");

export function pager({ page, pages, first, last, total }) {
  const turn = (to, label) => html("button", { "data-page": to, "aria-disabled": to < 1 || to > pages }, label);
  const place = `${words.whole(first)} to ${words.whole(last)} of ${words.whole(total)}`;
  return pages > 1 && [turn(page - 1, "Newer"), html("span", { class: "muted" }, place), turn(page + 1, "Older")];
}

export function loopRow(loop, selected, now) {
  const facts = words.joined(
    loop.totalIterations && words.counted(loop.totalIterations, words.unitOf(loop)),
    words.spent(loop),
    words.duration(words.elapsed(loop, now)),
  );
  return html(
    "button",
    { class: "loop", "data-key": loop.loopId, "data-loop": loop.loopId, "aria-current": loop.loopId === selected },
    html(
      "span",
      { class: "title" },
      html("span", { class: "name", title: loop.orchestratorId }, words.shortened(loop.orchestratorId)),
      words.badge(loop),
    ),
    html("span", { class: "facts muted" }, facts),
    spark(loop.spark, words.headline(loop)[1]),
  );
}

function spark(values, tone) {
  const [width, height] = [76, 26];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const share = (value) => (high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) || 0 : 0.5);
  const spots = values.map((value, index) => [(width * index) / (values.length - 1), height * (1 - share(value))]);
  const isDrawn = values.length > 1 && values.some(Boolean);
  return svg(
    "svg",
    { class: `spark ${tone}`, width, height, viewBox: `0 0 ${width} ${height}`, "aria-hidden": true },
    isDrawn && [
      svg("polyline", { points: spots.join(" ") }),
      svg("circle", { cx: width, cy: spots.at(-1)[1], r: 2.4 }),
    ],
  );
}

export const eventRows = (events) =>
  events.toReversed().map((event) => {
    const tone =
      event.event === "decision" ? words.verdictTone(event) : event.event === "loop_start" ? "accent" : "plain";
    return html(
      "button",
      { class: "event", "data-key": event.position, "data-loop": event.loopId },
      html("time", { class: "muted", datetime: event.timestamp }, words.clock(event.timestamp)),
      html("span", { class: `toned ${tone}` }, words.spaced(event.event)),
      html("span", { class: "name" }, words.shortened(event.orchestratorId)),
      html("span", { class: "text" }, event.text),
    );
  });
