// What the page shows is in its address, after the #, so that a reload, a new tab and Back all keep it.

const DEFAULTS = { view: "loops", loop: "", filter: "all", search: "", page: "1", since: "7d" };

export function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(Object.entries(DEFAULTS).map(([name, usual]) => [name, given.get(name) ?? usual]));
}

/** With `inPlace`, Back does not return to what was shown before. */
export function writeAddress(changes, { inPlace = false } = {}) {
  const parts = Object.entries({ ...readAddress(), ...changes }).filter(([name, value]) => value !== DEFAULTS[name]);
  const url = new URL(location.href);
  url.hash = new URLSearchParams(parts);
  if (url.href !== location.href) history[inPlace ? "replaceState" : "pushState"](null, "", url);
}
