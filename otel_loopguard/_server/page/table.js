// Tables. A column is its heading, its text for a row, and perhaps its class for a row. An empty one is left out.

import { html } from "./dom.js";
import * as words from "./words.js";

export const numeric = () => "number";
export const wrapped = () => "wrapped";

export function table(label, allColumns, rows, rowAttributes = () => ({})) {
  const columns = allColumns.filter(([, content]) => rows.some(content));
  const heading = columns.map(([name, , style]) => html("th", { class: style?.() }, name));
  const cells = (row) => columns.map(([, content, style]) => html("td", { class: style?.(row) }, content(row)));
  const body = rows.map((row) => html("tr", rowAttributes(row), cells(row)));
  return html(
    "div",
    { class: "scroll", tabindex: 0, role: "group", "aria-label": label },
    html("table", {}, html("thead", {}, html("tr", {}, heading)), html("tbody", {}, body)),
  );
}

export function seriesTable(series) {
  const isBest = (point) => point.number === series.best?.number;
  const tag = (point) => (series.isEvidence(point) ? "evidence" : isBest(point) && "best");
  const columns = [
    ["#", (point) => [point.number, tag(point) && html("small", {}, tag(point))]],
    [words.capital(series.measure), (point) => point.value != null && series.text(point.value), numeric],
    ["Cost", (point) => words.dollars(point.costUsd), numeric],
    [
      "State",
      (point) => point.value != null && point.state && words.stateWords(point.state),
      (point) => `toned ${words.stateTone(point?.state)}`,
    ],
    ["Tools", (point) => point.tools.join(", "), wrapped],
    ["Worker", (point) => point.workerId, wrapped],
    ["Result", result, (point) => point && `wrapped ${words.isUnsuccessful(point) ? "toned bad" : ""}`],
    ["Tokens", (point) => point.tokensUsed > 0 && words.whole(point.tokensUsed), numeric],
    ["Time", (point) => point.durationMs != null && words.duration(point.durationMs), numeric],
  ];
  return table(words.capital(`${series.unit}s`), columns, series.points.toReversed(), (point) => ({
    class: tag(point) ? `is-${tag(point)}` : null,
  }));
}

/** Only what is amiss: a step that did its work needs no word. */
function result(point) {
  const { repeated_calls: calls, repeated_results: results, stale_steps: stale, waiting } = point.features ?? {};
  return words.joined(
    words.isUnsuccessful(point) && words.joined(point.status, point.error),
    point.refusals > 0 && `${point.refusals} refused`,
    calls === 1 && results === 1 ? "a repeat" : stale > 0 && "nothing new",
    waiting > 0 && "waited",
  );
}
