// Keeps the page's state in step with the address and the server, and answers the user.

import { act } from "./actions.js";
import { readAddress, writeAddress } from "./address.js";
import { ask, connect } from "./connection.js";
import { byId } from "./dom.js";
import { draw, tell } from "./draw.js";
import { moveAmongRows } from "./keyboard.js";
import { addressOfEvidence, copyPolicy } from "./verdicts.js";

const MAX_EVENTS = 200;
const LINGER_MS = 2500;

const state = {
  address: readAddress(),
  /** The address for which the server sent the parts below. */
  answered: null,
  loops: new Map(),
  order: [],
  events: [],
  source: null,
  hovered: null,
  marked: null,
  clockOffset: 0,
};
const wasFollowing = () => history.state?.isFollowing || !readAddress().loop;
let isFollowing = wasFollowing();
let isOpeningLink = !isFollowing;

function take({ reset, now, loops = [], events = [], ...parts }) {
  if (reset) Object.assign(state, { loops: new Map(), events: [] });
  Object.assign(state, parts, { clockOffset: Date.parse(now) - Date.now() });
  for (const loop of loops) state.loops.set(loop.loopId, loop);
  state.loops = new Map(state.order.map((id) => [id, state.loops.get(id)]));
  for (const loop of [...state.loops.values(), state.detail].filter(Boolean)) {
    const { pending } = state.source.writes;
    loop.pending = Object.hasOwn(pending, loop.loopId) && pending[loop.loopId];
  }
  state.events = [...state.events, ...events].slice(-MAX_EVENTS);
  follow();
  draw(state);
  if (isOpeningLink && state.detail) {
    isOpeningLink = false;
    revealDetail({ takesFocus: false });
  }
}

/** Until the user chooses, a loop is watched to its end, and then gives way to one that runs. */
function follow() {
  const [shown, first] = [state.loops.get(state.address.loop), state.loops.get(state.order[0])];
  if (!isFollowing || !first || state.source.progress < 1) return;
  const quietMs = Date.now() + state.clockOffset - Date.parse(shown?.updatedAt);
  const givesWay = !shown || (shown.status !== "running" && quietMs > LINGER_MS && first.status === "running");
  const isBeingRead = state.detail && byId("detail").matches(":hover, :focus-within");
  if (givesWay && !isBeingRead) go({ loop: first.loopId }, { inPlace: true });
}

function go(changes, options) {
  const latest = changes.loop && { iteration: "", step: "" };
  writeAddress({ ...latest, ...changes }, { ...options, isFollowing });
  takeAddress();
}

function takeAddress() {
  state.address = readAddress();
  if (byId("search").value !== state.address.search) byId("search").value = state.address.search;
  ask(state.address);
  draw(state);
}

function choose(loop, button) {
  const isInList = byId("loops").contains(button);
  isFollowing = false;
  go({ loop, view: "loops" });
  revealDetail({ takesFocus: !isInList });
}

/** On a phone the detail is under the list, and the events are far below it anywhere. */
function revealDetail({ takesFocus }) {
  requestAnimationFrame(() => {
    const { top } = byId("detail").getBoundingClientRect();
    if (top < 0 || top > innerHeight / 2) byId("detail").scrollIntoView();
    if (takesFocus) byId("detail").focus({ preventScroll: true });
  });
}

function turnTo(changes) {
  go(changes);
  byId("loops").scrollTop = 0;
}

function switchTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  // Back at the system's theme, the page follows it again.
  localStorage.setItem("loopguard-theme", root.dataset.theme === system ? "" : root.dataset.theme);
}

function stayAndGo(changes) {
  isFollowing = false;
  go(changes);
}

function mark(marked) {
  state.marked = marked;
  stayAndGo(addressOfEvidence(state.detail, marked));
}

async function actOnShownLoop(action, button) {
  stayAndGo({});
  const outcome = await act(action, state.detail, button.dataset.stop);
  if (outcome) tell(outcome.message, outcome.isDone ? "good" : "bad");
}

/** By the `data-` attribute of the button. */
const CLICKS = {
  loop: choose,
  filter: (filter) => turnTo({ filter, page: "1" }),
  page: (page) => turnTo({ page }),
  find: (search) => turnTo({ view: "loops", filter: "all", search, page: "1" }),
  view: (view) => go({ view }),
  since: (since) => go({ since }),
  mark,
  iteration: (iteration) => stayAndGo({ iteration }),
  step: (step) => stayAndGo({ step }),
  copy: async (_, button) => tell(await copyPolicy(button), "good"),
  action: actOnShownLoop,
  cancel: () => byId("dialog").close(),
  switch: switchTheme,
};

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button:not([aria-disabled=true])");
  for (const [name, value] of Object.entries(button?.dataset ?? {})) CLICKS[name]?.(value, button);
});
document.addEventListener("keydown", moveAmongRows);
byId("detail").addEventListener("pointerover", ({ target }) => {
  if (target.dataset.point !== state.hovered) draw(Object.assign(state, { hovered: target.dataset.point }));
});
// A search is one entry in the history, however many keys it took.
byId("search").addEventListener("input", ({ target }) =>
  go({ search: target.value, page: "1" }, { inPlace: state.address.search !== "" }),
);
addEventListener("popstate", () => {
  isFollowing = wasFollowing();
  takeAddress();
});
addEventListener("resize", () => draw(state));
setInterval(() => {
  if (!state.totals?.running) return;
  follow();
  draw(state);
}, 1000);

connect(take, takeAddress);
document.documentElement.dataset.theme = localStorage.getItem("loopguard-theme") ?? "";
