// What the page shows is in its address, after the #, so that a reload, a new tab and Back all keep it.

const DEFAULTS = {
  view: "loops",
  loop: "",
  filter: "all",
  search: "",
  page: "1",
  since: "7d",
  iteration: "",
  step: "",
};
// No id is longer, and the server closes a socket that sends too much.
const LONGEST_PART = 2000;

export function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const part = (name) => given.get(name)?.slice(0, LONGEST_PART) ?? DEFAULTS[name];
  return Object.fromEntries(Object.keys(DEFAULTS).map((name) => [name, part(name)]));
}

/** With `inPlace`, Back does not return to what was shown before. */
export function writeAddress(changes, { inPlace = false, isFollowing = false } = {}) {
  const parts = Object.entries({ ...readAddress(), ...changes }).filter(([name, value]) => value !== DEFAULTS[name]);
  const url = new URL(location.href);
  url.hash = new URLSearchParams(parts);
  // The state outlives a reload, and is no part of a link.
  history[inPlace || url.href === location.href ? "replaceState" : "pushState"]({ isFollowing }, "", url);
}
