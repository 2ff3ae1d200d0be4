// A list that is marked `data-rows` is one stop for Tab. The arrow keys, Home and End move among its buttons.

const rowsOf = (list) => [...list.querySelectorAll(":scope > button")];

/** Call this after drawing. The stop is the row with the focus, else the chosen one, else the first. */
export function setTabStops() {
  for (const list of document.querySelectorAll("[data-rows]")) {
    const rows = rowsOf(list);
    const stop = rows.find((row) => row === document.activeElement) ?? rows.find((row) => row.ariaCurrent === "true");
    for (const row of rows) row.tabIndex = row === (stop ?? rows[0]) ? 0 : -1;
  }
}

export function moveAmongRows(event) {
  const list = event.target.parentElement;
  if (!list?.matches("[data-rows]") || event.altKey || event.ctrlKey || event.metaKey) return;
  const rows = rowsOf(list);
  const at = rows.indexOf(event.target);
  const to = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: rows.length - 1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  rows[to]?.focus();
  setTabStops();
}
