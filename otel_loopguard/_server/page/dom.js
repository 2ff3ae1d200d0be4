// Builds elements. Strings only ever become text nodes and attribute values, so users' text is never markup.

const SVG = "http://www.w3.org/2000/svg";

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);
export const byId = (id) => document.getElementById(id);
export const nothing = (...text) => html("p", { class: "nothing" }, text);

/**
 * Gives `parent` these children by changing only what differs, so that scrolling, focus and clicks survive.
 * An element with a `data-key` stands for one thing: it moves with that thing, and is never used for another.
 */
export function show(parent, ...children) {
  const focused = document.activeElement;
  update(parent, html("div", {}, children));
  // Moving an element takes the focus from it.
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
}

const keyOf = (node) => node.dataset?.key;

function update(current, wanted) {
  const old = [...current.childNodes];
  const keyed = new Map(old.map((node) => [keyOf(node), node]));
  const unkeyed = old.filter((node) => keyOf(node) === undefined);
  const nodes = [...wanted.childNodes].map((node) =>
    reuse(keyOf(node) === undefined ? unkeyed.shift() : keyed.get(keyOf(node)), node),
  );
  const kept = new Set(nodes);
  old.filter((node) => !kept.has(node)).forEach((node) => node.remove());
  let next = current.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else current.insertBefore(node, next);
  }
}

function reuse(there, node) {
  if (there?.isEqualNode(node)) return there;
  if (there?.nodeName !== node.nodeName || node.nodeType === Node.TEXT_NODE) return node;
  // Whether a <details> is open is the user's to say.
  const gone = there.getAttributeNames().filter((name) => name !== "open" && !node.hasAttribute(name));
  gone.forEach((name) => there.removeAttribute(name));
  for (const { name, value } of node.attributes) if (name !== "open") there.setAttribute(name, value);
  update(there, node);
  return there;
}
