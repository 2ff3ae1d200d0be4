// The overview: what `loopguard report` says of a period.

import { stopsChart } from "./chart.js";
import { html, nothing } from "./dom.js";
import { bigFigure } from "./loops.js";
import { numeric, table, wrapped } from "./table.js";
import * as words from "./words.js";

const PERIODS = { "24h": "24 hours", "7d": "7 days", "30d": "30 days", all: "All" };
const PADDING = 38;
const MAX_ROWS = 100;
const QUOTA_NOTE =
  "Those nearest to their limit, as recorded at each tenth of it. `loopguard quotas` has everyone's exact use.";
const KEYS_NOTE = " To record who they are, set `journal_identity = true` in the policy.";

export const periodTabs = (chosen) =>
  Object.entries(PERIODS).map(([since, label]) =>
    html("button", { "data-since": since, "aria-pressed": since === chosen }, label),
  );

export function overviewParts(report, width) {
  if (!report.loops && !report.quotas.length)
    return html("div", { class: "card" }, nothing("No loop ran in this period."));
  const hasHiddenKeys = report.quotas.some((row) => row.is_key_hidden);
  const advice = [...report.drift, ...report.next_steps].map((text) => html("li", {}, words.withCode(text)));
  return [
    html("dl", { class: "card figures big" }, figures(report)),
    card(`Stops by ${report.bucket}`, stopsOverTime(report, width - PADDING)),
    html(
      "div",
      { class: "halves" },
      tableCard(
        "By agent",
        [["Agent", (row) => finder(row.name, words.shortened(row.name)), wrapped], ...agentColumns],
        report.agents,
      ),
      tableCard(
        "By reason",
        [["Reason", (row) => finder(row.reason, words.spaced(row.reason)), wrapped], ...stopColumns],
        report.reasons,
      ),
      tableCard("What the latest stopped loops repeated", repeatColumns, report.repeated),
      tableCard("Costliest loops", costColumns, report.costliest),
      tableCard("Quotas", quotaColumns, report.quotas, QUOTA_NOTE + (hasHiddenKeys ? KEYS_NOTE : "")),
      tableCard("What the guard could not see", blindSpotColumns, report.blind_spots),
      advice.length > 0 && card("What to do next", html("ul", { class: "advice" }, advice)),
    ),
  ];
}

const card = (title, ...body) =>
  html(
    "section",
    { class: "card", "data-key": title },
    html("h2", { class: "card-title" }, title),
    html("div", { class: "card-body" }, body),
  );

const tableCard = (title, columns, rows, note) =>
  rows.length > 0 &&
  card(
    title,
    table(title, columns, rows.slice(0, MAX_ROWS)),
    note && html("p", { class: "footnote muted" }, words.withCode(note)),
    rows.length > MAX_ROWS &&
      html("p", { class: "footnote muted" }, `The first ${MAX_ROWS} of ${words.whole(rows.length)}.`),
  );

const finder = (search, label) => html("button", { class: "link", "data-find": search }, label);
const saved = (row) => words.spent({ costUsd: row.saved_cost_usd || null, totalTokens: row.saved_tokens }) || null;
const isEstimated = (row) => row.estimated_tokens > 0 || row.estimated_cost_usd > 0;
const spent = (row) =>
  words.spent({ costUsd: row.cost_usd, totalTokens: row.tokens, isEstimated: isEstimated(row) }) || null;
const count = (heading, key) => [heading, (row) => row[key] > 0 && words.whole(row[key]), numeric];

const figures = (report) => [
  bigFigure("Loops", words.whole(report.loops)),
  bigFigure("Stopped", words.whole(report.enforced_stops), "bad"),
  bigFigure("Would stop", words.whole(report.observed_stops), "observed", "in observe mode"),
  bigFigure("Wrong stops", words.whole(report.wrong_stops), "warn", "marked so, or it then succeeded"),
  report.turned_away > 0 && bigFigure("Turned away", words.whole(report.turned_away), "bad", "by a quota"),
  bigFigure("Spent", spent(report) ?? words.UNKNOWN, null, isEstimated(report) && "partly estimated"),
  report.judge.calls > 0 && bigFigure("The judge", spent(report.judge) ?? words.UNKNOWN, null, "on top of that"),
  bigFigure("After a would-be stop", saved(report) ?? words.UNKNOWN, null, "what enforcing would have saved"),
];

// Money comes first, so that it is in view where a table has to scroll.
const stopColumns = [
  ["Spent", spent, numeric],
  ["Would save", saved, numeric],
  count("Stopped", "enforced_stops"),
  count("Would stop", "observed_stops"),
  count("Wrong", "wrong_stops"),
];
const agentColumns = [...stopColumns, count("Turned away", "turned_away"), count("Loops", "loops")];
const opener = (row) => html("button", { class: "link", "data-loop": row.loop_id }, words.shortened(row.name));
const repeatColumns = [
  ["Loop", opener, wrapped],
  ["Call", (row) => row.call, wrapped],
  ["Result", (row) => row.result, wrapped],
];
const costColumns = [
  ["Loop", opener, wrapped],
  ["Spent", spent, numeric],
  ["Reason", (row) => row.reason && words.spaced(row.reason)],
  count("Steps", "steps"),
];
const blindSpotColumns = [
  ["Blind spot", (row) => words.capital(words.spaced(row.code))],
  count("Loops", "loops"),
  ["Agents", (row) => row.agents.join(", "), wrapped],
];
const quotaColumns = [
  ["Quota", (row) => row.quota, wrapped],
  ["Used", quotaUse, wrapped],
  ["For", (row) => (row.is_key_hidden ? "whoever used most" : row.key), wrapped],
  ["Used up", (row) => !row.has_renewed && row.stops > 0 && words.whole(row.stops), numeric],
  ["Renews", (row) => !row.has_renewed && row.renews && words.clock(row.renews)],
];

function quotaUse({ used, limit, unit, has_renewed: hasRenewed }) {
  if (hasRenewed) return "nothing since it renewed";
  if (used == null || limit == null) return null;
  const isMoney = /usd/i.test(unit);
  const [write, suffix] = isMoney ? [words.dollars, ""] : [words.whole, ` ${unit}`];
  const meter = html("meter", { value: used, max: limit, low: 0.8 * limit, high: 0.999 * limit, optimum: 0 });
  return [meter, `at least ${write(used)} of ${write(limit)}${suffix}`];
}

function stopsOverTime({ timeline, timeline_is_cut: isCut, bucket, stopped }, width) {
  if (!stopped) return nothing("No stop in this period, made or observed.");
  const key = (tone, label) => html("span", { class: `badge dot ${tone}` }, label);
  const columns = timeline.map((each) => ({
    label: words.period(each.start, bucket),
    made: each.enforced_stops,
    observed: each.observed_stops,
  }));
  return [
    html(
      "p",
      { class: "legend muted" },
      isCut && `Only ${timeline.length} ${bucket}s are drawn`,
      key("bad", "Stopped"),
      key("observed", "Would stop"),
    ),
    stopsChart(columns, width),
  ];
}
