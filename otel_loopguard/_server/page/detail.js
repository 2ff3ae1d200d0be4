// Everything about the chosen loop.

import { controlButtons } from "./actions.js";
import { chart, chartTitle } from "./chart.js";
import { html, nothing } from "./dom.js";
import { loopRow } from "./loops.js";
import { cutNote, hasEvidence, seriesOf } from "./series.js";
import { seriesTable } from "./table.js";
import { markedVerdict, verdictNotes } from "./verdicts.js";
import * as words from "./words.js";

const PADDING = 40;
const POINTS_IN_A_PAGE = 200;

export function detailParts({ detail: loop, source, address, hovered, marked: chosenKey }, now, width) {
  const marked = markedVerdict(loop, chosenKey);
  const text = words.numberFormat(
    loop.target,
    loop.bestValue,
    ...loop.trajectory.map((point) => point.value),
    ...loop.verdicts.flatMap((verdict) => Object.values(verdict.evidence)),
  );
  const [main, steps] = seriesOf(loop, marked, text);
  return [
    head(loop, source, address.loop),
    html("dl", { class: "figures" }, figures(loop, text, now)),
    [main.points.length > 0 && main, hasEvidence(steps) && steps]
      .filter(Boolean)
      .map((series) => chartPanel(series, hovered, width)),
    html(
      "div",
      { class: "lower", "data-key": loop.loopId },
      html(
        "div",
        {},
        html("h3", {}, "Verdicts and their evidence"),
        html("div", { class: "verdicts scroll" }, verdictNotes(loop, marked, text, source.writes)),
      ),
      html("div", {}, tablePanel(main, true), tablePanel(steps, hasEvidence(steps)), innerLoops(loop, now)),
    ),
  ];
}

/** Stands in for the detail until the server has sent it. `row` is the loop's row in the list, if it has one. */
export const awaitedDetail = (row, why) => [
  row && html("header", { class: "detail-head" }, html("h2", {}, row.orchestratorId), words.badge(row)),
  nothing(why),
];

export function notFound(id, { journal, progress }) {
  if (progress < 1) return nothing("Looking for it…");
  const cause = journal ? `It is not in ${journal}. It may have been pruned.` : "This server may have forgotten it.";
  return [
    html("header", { class: "detail-head" }, html("h2", {}, "Not found")),
    nothing("No loop or trace has the id ", html("code", {}, words.shortened(id)), `. ${cause}`),
  ];
}

function head(loop, { traceUrl, writes }, wanted) {
  const link = traceUrl && /^[0-9a-f]{32}$/i.test(loop.traceId) && traceUrl.replaceAll("{trace_id}", loop.traceId);
  const id = (name, value, title) => value && html("span", { title }, `${name} `, html("code", {}, value));
  const statusIsHidden = loop.decision === "stop" && loop.status !== "completed";
  const outer = loop.outer && html("button", { class: "link", "data-loop": loop.outer.loopId }, loop.outer.name);
  return html(
    "header",
    { class: "detail-head" },
    html("h2", {}, loop.orchestratorId),
    words.badge(loop),
    statusIsHidden && html("span", { class: "badge plain" }, words.capital(loop.status)),
    html(
      "div",
      { class: "controls", "data-key": "controls" },
      controlButtons(loop, writes),
      link && html("a", { class: "button", href: link, target: "_blank", rel: "noreferrer" }, "Open the trace ↗"),
    ),
    html(
      "p",
      { class: "ids muted" },
      html("span", {}, `Started ${words.clock(loop.startedAt)}`),
      id("Loop", loop.loopId),
      id("User", loop.user),
      id("Conversation", loop.conversation),
      id("Trace", loop.traceId, traceUrl ? null : "Start the server with --trace-url to get a link"),
      outer && html("span", {}, "Inside ", outer),
      loop.otherMatches > 0 &&
        html("button", { class: "link", "data-find": wanted }, "Other loops fit this address too"),
    ),
  );
}

const figure = (label, value, note) =>
  html("div", {}, html("dt", {}, label), html("dd", {}, value ?? words.UNKNOWN, html("small", {}, note || null)));

function figures(loop, text, now) {
  const [count, cost, measure] = [loop.totalIterations, loop.costUsd, words.measureOf(loop)];
  const outcomes = words.joined(
    loop.failureCount && `${loop.failureCount} failed`,
    loop.timeoutCount && `${loop.timeoutCount} timed out`,
    !loop.countsSteps && loop.totalSteps && words.counted(loop.totalSteps, "step"),
  );
  const pace =
    loop.throughput &&
    `${loop.throughput < 100 ? Number(loop.throughput.toPrecision(2)) : words.compact(loop.throughput)} a minute`;
  return [
    figure(words.capital(`${words.unitOf(loop)}s`), words.whole(count), outcomes),
    loop.isAgent && agentFigures(loop),
    loop.value != null && [
      figure(`Latest ${measure}`, text(loop.value), loop.state && words.stateWords(loop.state).toLowerCase()),
      figure(`Best ${measure}`, text(loop.bestValue), words.place(loop.bestIteration)),
    ],
    figure(
      "Tokens",
      words.compact(loop.totalTokens),
      loop.avgTokensPerIteration && `${words.compact(loop.avgTokensPerIteration)} each`,
    ),
    figure(
      "Cost",
      words.dollars(cost),
      words.joined(
        cost == null ? loop.totalTokens && "no price known" : count && `${words.dollars(cost / count)} each`,
        loop.isEstimated && "partly estimated",
      ),
    ),
    figure("Duration", words.duration(words.elapsed(loop, now)), pace),
  ];
}

function agentFigures({ toolCalls, refusals, observedRefusals, trajectory, earlierPoints }) {
  const calls = Map.groupBy(
    trajectory.flatMap((point) => point.tools),
    (name) => name,
  );
  const [most] = [...calls.values()].sort((one, other) => other.length - one.length);
  const note = most && (earlierPoints ? `lately most to ${most[0]}` : `${most.length} to ${most[0]}`);
  return [
    figure("Tool calls", words.whole(toolCalls), note),
    refusals > 0 && figure("Refused calls", words.whole(refusals)),
    observedRefusals > 0 && figure("Would refuse", words.whole(observedRefusals), "in observe mode"),
  ];
}

function chartPanel(series, hovered, width) {
  const point = series.points.find(({ number }) => hovered === `${series.unit} ${number}`);
  const readout =
    point &&
    words.joined(
      `#${point.number}`,
      point.value != null && `${series.measure} ${series.text(point.value)}`,
      point.tools.join(", "),
      point.workerId,
      point.tokensUsed && words.counted(point.tokensUsed, "token"),
      words.dollars(point.costUsd),
      words.isUnsuccessful(point) && point.status,
    );
  const legend = words.joined(cutNote(series), hasEvidence(series) && `Shaded ${series.unit}s are the evidence`);
  return html(
    "div",
    {},
    html(
      "div",
      { class: "chart-head" },
      html("h3", {}, chartTitle(series)),
      html("span", { class: "readout muted clip" }, readout ?? legend),
    ),
    chart(series, width - PADDING),
  );
}

function tablePanel(series, isOpen) {
  const title = [words.capital(`${series.unit}s`), html("small", { class: "muted" }, cutNote(series))];
  return (
    series.points.length > 0 &&
    html(
      "details",
      { open: isOpen ? "" : null, "data-key": `${series.unit} ${isOpen}` },
      html("summary", {}, title),
      seriesTable(series),
      cutNote(series) && pageTurns(series),
    )
  );
}

function pageTurns({ unit, points, total }) {
  const [first, last] = [points[0].number, points.at(-1).number];
  const turn = (label, to, isOn) =>
    html("button", { [`data-${unit}`]: to, "aria-disabled": !isOn }, `${label} ${unit}s`);
  return html(
    "div",
    { class: "feedback" },
    turn("Later", last + POINTS_IN_A_PAGE < total ? last + POINTS_IN_A_PAGE : "", last < total),
    turn("Earlier", first - 1, first > 1 && points.length === POINTS_IN_A_PAGE),
  );
}

function innerLoops({ innerLoops: loops, innerLoopCount: total }, now) {
  const cut = loops.length < total && `${loops.length} of ${words.whole(total)}`;
  const rows = loops.map((each) => loopRow(each, null, now));
  return (
    total > 0 && [
      html("h3", {}, "Loops inside it", html("small", { class: "muted" }, cut)),
      html("div", { class: "scroll", "data-rows": "" }, rows),
    ]
  );
}
