// Signs in without leaving the address, which may link to a loop, and keeps the token out of it.

const form = document.querySelector("form");
const alert = form.querySelector("[role=alert]");

history.replaceState(null, "", location.pathname + location.hash);

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const query = new URLSearchParams(new FormData(form));
  const response = await fetch(`./?${query}`, { method: "HEAD" }).catch(() => null);
  if (response?.ok) return location.reload();
  alert.textContent = response ? "That is not the token." : "The server does not answer.";
  alert.hidden = false;
  form.elements.token.select();
});
