// Refreshes #live, and sends forms without leaving the page. Every page also works without this.
"use strict";

const REFRESH_MS = 3000;
const TIMEOUT_MS = 10000;
const FEEDBACK_MS = 15000;

const live = document.getElementById("live");
const pulse = document.getElementById("pulse");
const warning = document.getElementById("warning");

let paused = false; // by the operator
let sending = false; // a form is on its way
let failure = null; // why the last request failed
let refusal = null; // why the server refused the last form, and until when that is shown
let held = null; // why the last change was not shown
let shownAt = new Date(); // when the page was last known to be current
let formsSent = 0;
// The address to refresh from while the outcome of a change is shown, and until when.
let feedback = { address: location.href, until: Date.now() + FEEDBACK_MS };

class Unreachable extends Error {}

// Returns the page and its address after redirects, or throws an error that says what went wrong.
async function load(address, options) {
  const url = new URL(address);
  let answer, text;
  try {
    // Without the user name and password that the address may hold, which fetch refuses.
    answer = await fetch(url.origin + url.pathname + url.search, {
      headers: { Accept: "text/html" },
      ...options,
    });
    text = await answer.text();
  } catch {
    throw new Unreachable("The receiver does not answer.");
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  if (answer.ok) return { page, address: answer.url };
  if (answer.type === "opaqueredirect") throw new Error("Reload the page to sign in again.");
  const reason = page.getElementById("reason")?.textContent.trim();
  if (reason) throw new Error(reason);
  // A proxy answered in place of the receiver.
  const Kind = answer.status >= 500 ? Unreachable : Error;
  throw new Kind(`The server answered ${answer.status}.`);
}

// Makes `old` equal to `fresh`, leaving in place the nodes that have not changed.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const sameShape =
    old.cloneNode().isEqualNode(fresh.cloneNode()) &&
    old.childNodes.length === fresh.childNodes.length;
  if (!sameShape) return old.replaceWith(fresh);
  [...fresh.childNodes].forEach((child, index) => patch(old.childNodes[index], child));
}

function patchById(id, page) {
  patch(document.getElementById(id), page.getElementById(id));
}

// What identifies a control from one refresh to the next.
function keyOf(control) {
  return control.dataset.key ?? control.getAttribute("href") ?? control.closest("details")?.id;
}

function display(page) {
  for (const details of live.querySelectorAll("details")) {
    page.getElementById(details.id)?.toggleAttribute("open", details.open);
  }
  const focused = live.contains(document.activeElement) ? document.activeElement : null;
  const key = focused && keyOf(focused);
  patchById("content", page);
  patchById("feedback", page);
  if (focused && !focused.isConnected) {
    const controls = [...live.querySelectorAll("a, button, summary")];
    controls.find((control) => keyOf(control) === key)?.focus({ preventScroll: true });
  }
  document.title = page.title;
  shownAt = new Date();
}

// A change could clear a selection, or move another run's button under the pointer.
function reasonToHold() {
  const selection = getSelection();
  if (!selection.isCollapsed && selection.containsNode(live, true)) return "text is selected";
  const hasPointer = matchMedia("(hover: hover)").matches; // on a touch screen, :hover sticks
  return hasPointer && live.querySelector("button:hover") ? "you point at a button" : null;
}

function showStatus() {
  const state = failure ? "Offline" : sending ? "Saving" : paused || held ? "Paused" : "Live";
  pulse.textContent = state;
  pulse.className = state.toLowerCase();
  pulse.hidden = !live;

  const time = `${shownAt.toISOString().slice(11, 19)} UTC`;
  let text = "";
  if (failure) text = failure.message + (live ? ` This page shows the state at ${time}.` : "");
  else if (Date.now() < refusal?.until) text = `That did not work. ${refusal.message}`;
  else if (held && !paused) text = `Updates are paused while ${held}. Last update: ${time}.`;
  if (warning.textContent !== text) warning.textContent = text;
  warning.className = failure ? "offline" : "";
  warning.hidden = !text;
  for (const button of live?.querySelectorAll("button") ?? []) button.disabled = Boolean(failure);
}

async function refresh() {
  const formsBefore = formsSent;
  const address = Date.now() < feedback.until ? feedback.address : location.href;
  try {
    const { page } = await load(address, {
      redirect: "manual",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (!page.getElementById("live")) throw new Error("Reload the page to go on.");
    if (document.getElementById("reason")) return location.reload(); // the outage is over
    failure = null;
    held = reasonToHold();
    // An answer that was requested before a form took effect would bring back the old state.
    if (!sending && formsSent === formsBefore) {
      if (paused || held) patchById("feedback", page);
      else display(page);
    }
  } catch (error) {
    failure = error;
  }
  showStatus();
}

async function refreshForever() {
  const hasFeedback = document.querySelector("#feedback p");
  if (!document.hidden && (!paused || failure || hasFeedback)) await refresh();
  setTimeout(refreshForever, REFRESH_MS);
}

// The outcome of a change belongs to this view, not to a reload or a bookmark of it.
function withoutFeedback(address) {
  const url = new URL(address);
  url.searchParams.delete("did");
  url.searchParams.delete("run");
  return url;
}

async function send(form, button) {
  const action = button?.hasAttribute("formaction") ? button.formAction : form.action;
  const body = new URLSearchParams(new FormData(form));
  sending = true;
  refusal = null;
  showStatus();
  try {
    const { page, address } = await load(action, { method: "POST", body });
    failure = held = null;
    if (!live || !page.getElementById("live")) {
      // To or from a confirmation page. fetch drops the fragment that marks the place.
      const place = live ? "" : new URL(body.get("back") ?? "", address).hash;
      return location.assign(address + place);
    }
    feedback = { address, until: Date.now() + FEEDBACK_MS };
    display(page);
  } catch (error) {
    if (error instanceof Unreachable) failure = error;
    else refusal = { message: error.message, until: Date.now() + FEEDBACK_MS };
  } finally {
    sending = false;
    formsSent += 1;
  }
  showStatus();
}

document.addEventListener("submit", (event) => {
  if (event.target.method === "post") {
    event.preventDefault();
    if (!sending) send(event.target, event.submitter);
  } else if (live && failure instanceof Unreachable) {
    event.preventDefault();
  }
});

document.addEventListener("click", (event) => {
  // The second click of a double click may land on a button that has only just appeared.
  const isSecondClick = event.detail > 1 && event.target.closest("form button");
  // The browser's own error page would not come back by itself, as this page does.
  const isDeadLink =
    live && failure instanceof Unreachable && event.target.closest("a")?.origin === location.origin;
  if (isSecondClick || isDeadLink) event.preventDefault();
});

pulse.addEventListener("click", () => {
  paused = !paused && !failure;
  if (!paused) refresh();
  showStatus();
});

history.replaceState(null, "", withoutFeedback(location.href));
showStatus();
if (live) setTimeout(refreshForever, REFRESH_MS);
