// Keeps the page current by fetching it again and swapping #live. Every page works without this.
"use strict";

const PERIOD_MS = 3000;
const pulse = document.getElementById("pulse");
const live = document.getElementById("live");
let paused = false;

function show(state) {
  pulse.textContent = state;
  pulse.className = state.toLowerCase();
  pulse.hidden = false;
}

// A swap would take away a selection, the keyboard's place, or a button from under the pointer.
function inUse() {
  return !getSelection().isCollapsed || live.querySelector(":focus-visible, button:hover");
}

async function refresh() {
  const answer = await fetch(location.origin + location.pathname + location.search, {
    headers: { Accept: "text/html" },
    signal: AbortSignal.timeout(10 * PERIOD_MS),
  });
  if (!answer.ok) throw new Error(answer.statusText);
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  for (const details of live.querySelectorAll("details")) {
    page.getElementById(details.id)?.toggleAttribute("open", details.open);
  }
  const fresh = page.getElementById("live");
  if (paused || inUse() || fresh.innerHTML === live.innerHTML) return;
  const scrolled = [...live.querySelectorAll(".scroll")].map((table) => table.scrollLeft);
  live.replaceChildren(...fresh.childNodes);
  live.querySelectorAll(".scroll").forEach((table, i) => (table.scrollLeft = scrolled[i] ?? 0));
}

async function tick() {
  if (!paused && !document.hidden) {
    const state = await refresh().then(() => "Live", () => "Stale");
    if (!paused) show(state);
  }
  setTimeout(tick, PERIOD_MS);
}

pulse.addEventListener("click", () => {
  paused = !paused;
  show(paused ? "Paused" : "Live");
});

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

// The notice about a change belongs to this view, not to a reload or a bookmark of it.
const address = new URL(location);
address.searchParams.delete("did");
history.replaceState(null, "", address);

show("Live");
setTimeout(tick, PERIOD_MS);
