// Refreshes #live, and sends forms without leaving the page. Every page also works without this.
//
// A click must hit the row that the person saw. So while they may be aiming at a button, a change
// that would move one is held back. A row (an element with `data-key`) changes whole or not at all,
// so that its form always names the version that it shows.
"use strict";

const REFRESH_MS = 3000;
const TIMEOUT_MS = 10000;
const FEEDBACK_MS = 15000;
const AIMING_MS = 2000; // after the pointer last moved

const live = document.getElementById("live");
const pulse = document.getElementById("pulse");
const warning = document.getElementById("warning");
const [warningText, showButton] = warning.children;

let paused = false; // by the operator
let sending = false; // a form is on its way
let failure = null; // why the last request failed
let refusal = null; // why the server refused the last form, and until when that is shown
let held = null; // why some of the last page is not shown
let shownAt = new Date(); // when the page was last known to be current
let formsSent = 0;
let movedAt = 0;
let pressed = null; // the last button that sent a form, and its place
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
  for (const each of page.querySelectorAll("noscript")) each.remove();
  if (answer.ok) return { page, address: answer.url };
  if (answer.type === "opaqueredirect") throw new Error("Reload the page to sign in again.");
  const reason = page.getElementById("reason")?.textContent.trim();
  if (reason) throw new Error(reason);
  // A proxy answered in place of the receiver.
  const Kind = answer.status >= 500 ? Unreachable : Error;
  throw new Kind(`The server answered ${answer.status}.`);
}

// A node's children, each under a name that stays the same from one refresh to the next.
function childrenByName(parent) {
  const children = new Map();
  const counts = new Map();
  let name = "";
  for (const node of parent.childNodes) {
    if (node instanceof Element) {
      const label = node.matches("button") ? node.textContent : node.getAttribute("href");
      const kind = `${node.nodeName} ${node.dataset.key || node.id || label}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      name = `${kind} ${counts.get(kind)}`;
    } else {
      name = `text after ${name}`;
    }
    children.set(name, node);
  }
  return children;
}

// Makes `old` equal to `fresh`, keeping every node that both have. If `isAllowed` says no after a
// change, that change is undone. Returns whether all of them were made.
function patch(old, fresh, isAllowed) {
  const undo = [];
  let complete = true;
  let depth = 0;

  function attempt(node, change) {
    const start = undo.length;
    depth += 1;
    change();
    depth -= 1;
    if (depth > 0 || undo.length === start || isAllowed()) return;
    for (const step of undo.splice(start).reverse()) step();
    if (node.dataset?.key) node.toggleAttribute("data-outdated", true);
    complete = false;
  }

  // Puts a node before `next`, or removes it if there is no parent.
  function place(node, parent, next) {
    const { parentNode, nextSibling } = node;
    undo.push(() => (parentNode ? parentNode.insertBefore(node, nextSibling) : node.remove()));
    if (parent) parent.insertBefore(node, next);
    else node.remove();
  }

  function setAttribute(node, name, value) {
    const set = (to) => (to === null ? node.removeAttribute(name) : node.setAttribute(name, to));
    const before = node.getAttribute(name);
    if (before === value) return;
    undo.push(() => set(before));
    set(value);
  }

  function update(node, wanted) {
    if (node.isEqualNode(wanted)) return;
    if (!(node instanceof Element)) {
      const before = node.data;
      return attempt(node, () => {
        undo.push(() => (node.data = before));
        node.data = wanted.data;
      });
    }
    if (node.dataset.key) attempt(node, () => updateElement(node, wanted));
    else updateElement(node, wanted);
  }

  function updateElement(node, wanted) {
    for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
      if (name === "open") continue; // the person opens and closes details
      attempt(node, () => setAttribute(node, name, wanted.getAttribute(name)));
    }
    const have = childrenByName(node);
    const want = childrenByName(wanted);
    for (const [name, child] of have) if (!want.has(name)) attempt(child, () => place(child));
    let previous = null;
    for (const [name, model] of want) {
      const child = have.get(name) ?? model.cloneNode(true);
      const isEarly = previous?.compareDocumentPosition(child) & Node.DOCUMENT_POSITION_PRECEDING;
      if (!have.has(name) || isEarly) {
        attempt(child, () => place(child, node, previous ? previous.nextSibling : node.firstChild));
      }
      if (child.parentNode !== node) continue;
      update(child, model);
      previous = child;
    }
  }

  update(old, fresh);
  return complete;
}

function placeOf(button) {
  const { left, top, width, height } = button.getBoundingClientRect();
  return { button, left, top, width, height };
}

function overlap(a, b) {
  const across = a.left < b.left + b.width && b.left < a.left + a.width;
  return across && a.top < b.top + b.height && b.top < a.top + a.height;
}

// Nothing tells where a finger is about to land, so on a touch screen they may always be aiming.
function mayBeAiming() {
  return (
    matchMedia("(any-pointer: coarse)").matches ||
    Date.now() - movedAt < AIMING_MS ||
    live.querySelector("[data-key]:hover, button:hover, :focus-visible") !== null ||
    (pressed && overlap(pressed, pointer))
  );
}

// Returns a check that the page still has what the person is using, in the same place.
function protect() {
  const buttons = () => [...live.querySelectorAll("button:enabled")].map(placeOf);
  const kept = [...live.querySelectorAll("textarea")].filter((box) => box.value);
  kept.push(...live.querySelectorAll(":focus-visible"));
  if (!mayBeAiming()) pressed = null;
  const onScreen = (each) => each.top < innerHeight && each.top + each.height > 0;
  const places = mayBeAiming() ? buttons().filter(onScreen) : [];
  if (pressed) places.push({ ...pressed, wasPressed: true });
  return () => {
    if (!kept.every((node) => node.isConnected)) return false;
    const now = places.length ? buttons() : [];
    return places.every((before) =>
      now.every((after) =>
        after.button === before.button
          ? before.wasPressed || Math.hypot(after.top - before.top, after.left - before.left) < 2
          : !overlap(before, after),
      ),
    );
  };
}

function display(page, { force = false } = {}) {
  const focused = live.contains(document.activeElement) ? document.activeElement : null;
  const row = focused?.closest("[data-key]");
  const selection = getSelection();
  const patchById = (id, isAllowed) =>
    patch(document.getElementById(id), page.getElementById(id), isAllowed);
  patchById("feedback", () => true);
  if (!force && !selection.isCollapsed && selection.containsNode(live, true)) {
    held = "Updates are paused while text is selected.";
    return;
  }
  if (force) pressed = null;
  const isComplete = patchById("content", force ? () => true : protect());
  held = isComplete ? null : "This page has changed.";
  const target = [focused, row, focused && live].find((each) => each?.isConnected && !each.disabled);
  target?.focus({ preventScroll: true });
  document.title = page.title;
  shownAt = new Date();
}

function showStatus() {
  const state = failure ? "Offline" : sending ? "Saving" : paused ? "Paused" : "Live";
  pulse.textContent = state;
  pulse.className = state.toLowerCase();
  pulse.hidden = !live;

  const time = `${shownAt.toISOString().slice(11, 19)} UTC`;
  let text = held ?? "";
  if (failure) text = failure.message + (live ? ` This page shows the state at ${time}.` : "");
  else if (Date.now() < refusal?.until) text = `That did not work: ${refusal.message}`;
  if (warningText.textContent !== text) warningText.textContent = text;
  warning.className = failure ? "offline" : "";
  warning.hidden = !text;
  showButton.hidden = text !== held;
}

async function refresh(options) {
  const formsBefore = formsSent;
  const address = Date.now() < feedback.until ? feedback.address : location.href;
  try {
    const { page } = await load(address, {
      redirect: "manual",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (live && !page.getElementById("live")) throw new Error("Reload the page to go on.");
    if (document.getElementById("reason")) return location.reload(); // the outage is over
    failure = null;
    // An answer that was requested before a form took effect would bring back the old state.
    const isCurrent = !sending && formsSent === formsBefore;
    if (live && isCurrent && (!paused || options)) display(page, options);
  } catch (error) {
    failure = error;
  }
  showStatus();
}

async function refreshForever() {
  const isWanted = (live && !paused) || failure;
  if (isWanted && !document.hidden) await refresh();
  else showStatus();
  setTimeout(refreshForever, REFRESH_MS);
}

async function send(form, button) {
  const action = button?.hasAttribute("formaction") ? button.formAction : form.action;
  const body = new URLSearchParams(new FormData(form));
  sending = true;
  refusal = null;
  pressed = button && placeOf(button);
  showStatus();
  try {
    const { page, address } = await load(action, { method: "POST", body });
    failure = null;
    if (!live || !page.getElementById("live")) {
      // To or from a confirmation page. fetch drops the fragment that marks the place.
      const place = live ? "" : new URL(body.get("back") ?? "", address).hash;
      return location.assign(address + place);
    }
    form.reset();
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
  const isChange = event.target.method === "post";
  if (isChange || (live && failure instanceof Unreachable)) event.preventDefault();
  if (isChange && !sending && !(live && failure)) send(event.target, event.submitter);
});

document.addEventListener("click", (event) => {
  // The second click of a double click may land on a button of the next page.
  const isSecondClick = event.detail > 1 && event.target.closest("form button");
  // The browser's own error page would not come back by itself, as this page does.
  const isDeadLink =
    live && failure instanceof Unreachable && event.target.closest("a")?.origin === location.origin;
  if (isSecondClick || isDeadLink) event.preventDefault();
});

const pointer = { left: -1, top: -1, width: 1, height: 1 };
document.addEventListener("pointermove", (event) => {
  movedAt = Date.now();
  [pointer.left, pointer.top] = [event.clientX, event.clientY];
});
document.addEventListener("scroll", () => (pressed = null));

showButton.addEventListener("click", () => {
  live.focus({ preventScroll: true });
  refresh({ force: true });
});

pulse.addEventListener("click", () => {
  paused = !paused && !failure;
  if (!paused) refresh();
  showStatus();
});

// The outcome of a change belongs to this view, not to a reload or a bookmark of it.
const address = new URL(location.href);
address.searchParams.delete("did");
address.searchParams.delete("row");
history.replaceState(null, "", address);
for (const each of document.querySelectorAll("noscript")) each.remove();
document.documentElement.classList.add("scripted");
showStatus();
setTimeout(refreshForever, REFRESH_MS);
