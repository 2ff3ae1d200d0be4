// Draws the whole page from its state.

import { isLive } from "./connection.js";
import { awaitedDetail, detailParts, notFound } from "./detail.js";
import { byId, html, nothing, show } from "./dom.js";
import { graph } from "./graph.js";
import { setTabStops } from "./keyboard.js";
import { eventRows, filterTabs, loopRows, pager, totalFigures } from "./loops.js";
import { overviewParts, periodTabs } from "./overview.js";
import * as words from "./words.js";

const TELLING_MS = 8000;
const SERVER_IS_DOWN = "The server does not answer. This will show when it is back.";

let isPending = false;
let telling;

export function draw(state) {
  if (isPending) return;
  isPending = true;
  requestAnimationFrame(() => {
    isPending = false;
    drawConnection();
    if (!state.source) return;
    drawFrame(state);
    if (!byId("board").hidden) drawBoard(state);
    if (!byId("overview").hidden) drawOverview(state);
    setTabStops();
  });
}

/** Says how an action went, for a few seconds. */
export function tell(message, tone) {
  show(byId("told"), html("p", { class: `card ${tone}` }, message));
  clearTimeout(telling);
  telling = setTimeout(show, TELLING_MS, byId("told"));
}

const isAnswered = ({ address, answered }, ...names) => names.every((name) => address[name] === answered[name]);

function drawConnection() {
  byId("connection").className = `badge dot ${isLive() ? "good" : "warn pulse"}`;
  show(byId("connection"), isLive() ? "Live" : "Reconnecting");
  document.body.classList.toggle("is-stale", !isLive());
}

function drawFrame({ source, totals, address }) {
  const notes = words.joined(
    source.journal ?? "spans sent to this server",
    source.progress < 1 && `reading, ${Math.floor(100 * source.progress)}%`,
  );
  const partial = source.isPartial && "This server has forgotten its oldest loops. Give it --journal to keep them all.";
  const notices = [...source.problems, partial].filter(Boolean);
  const view = address.view === "overview" ? "overview" : "loops";
  const isEmpty = totals.loops === 0 && !address.loop;
  document.title = totals.running ? `${totals.running} running · loopguard` : "loopguard";
  show(byId("source"), notes);
  show(
    byId("notices"),
    notices.map((notice) => html("p", { class: "notice" }, notice)),
  );
  show(byId("journal-name"), source.journalForShell);
  show(byId("endpoint"), location.origin);
  for (const tab of byId("views").children) tab.ariaPressed = tab.dataset.view === view;
  byId("empty").hidden = !isEmpty;
  byId("board").hidden = isEmpty || view !== "loops";
  byId("overview").hidden = isEmpty || view !== "overview";
  byId("from-journal").hidden = source.takesSpans;
  byId("from-spans").hidden = !source.takesSpans;
}

function drawBoard(state) {
  const { address, totals } = state;
  const now = isLive() ? Date.now() + state.clockOffset : 0;
  const selected = isAnswered(state, "loop") ? state.detail?.loopId : address.loop;
  const hasList = isLive() || isAnswered(state, "filter", "search", "page");
  show(byId("totals"), totalFigures(totals));
  show(byId("filters"), filterTabs(totals, state.counts, address.filter));
  show(byId("loops"), hasList ? loopRows([...state.loops.values()], selected, now) : nothing(SERVER_IS_DOWN));
  show(byId("pager"), hasList && pager(state.paging));
  show(byId("events"), eventRows(state.events));
  show(byId("graph"), graph(state.graph));
  drawDetail(state, now);
}

function drawDetail(state, now) {
  const [panel, wanted] = [byId("detail"), state.address.loop];
  const isAwaited = !isAnswered(state, "loop");
  // The page would jump if the panel shrank for the moment that the answer takes.
  panel.style.minHeight = isAwaited ? `${panel.offsetHeight}px` : "";
  if (!wanted) show(panel, nothing("Choose a loop."));
  else if (isAwaited) show(panel, awaitedDetail(state.loops.get(wanted), isLive() ? "Loading…" : SERVER_IS_DOWN));
  else show(panel, state.detail ? detailParts(state, now, panel.clientWidth) : notFound(wanted, state.source));
}

function drawOverview(state) {
  const hasReport = state.report && isAnswered(state, "view", "since");
  show(byId("periods"), periodTabs(state.address.since));
  show(
    byId("report"),
    hasReport
      ? overviewParts(state.report, byId("report").clientWidth)
      : nothing(isLive() ? "Loading…" : SERVER_IS_DOWN),
  );
}
