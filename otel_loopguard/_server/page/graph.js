// Who gave work to whom, as nested lists. The style sheet draws the lines, and the browser wraps the names.

import { html, nothing } from "./dom.js";
import * as words from "./words.js";

export function graph({ orchestrators, leftOut }) {
  if (!orchestrators.length) {
    return nothing(words.withCode("None yet. Set `loopguard.worker` on an iteration, or run one loop inside another."));
  }
  return [
    html("ul", { class: "graph" }, orchestrators.map(branch)),
    leftOut > 0 &&
      nothing(words.withCode(`This leaves out ${words.whole(leftOut)} more. \`loopguard graph\` has all.`)),
  ];
}

const branch = (node) => html("li", {}, box(node), node.workers.length > 0 && html("ul", {}, node.workers.map(branch)));

function box(node) {
  const facts = words.joined(
    node.totalIterations && words.counted(node.totalIterations, words.unitOf(node)),
    node.unsuccessfulCount && `${words.whole(node.unsuccessfulCount)} unsuccessful`,
    words.spent(node),
  );
  return html(
    "div",
    { class: node.workers.length ? "orchestrator" : "worker" },
    html("span", { class: "name", title: node.name }, words.shortened(node.name)),
    html("span", { class: "muted" }, facts),
  );
}
