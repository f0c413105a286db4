// Keeps a page current: fetches it again every `data-refresh` seconds, and changes only what differs, so that
// scrolling, focus, open sections and a chart's zoom stay as they are. The server formats every figure.
"use strict";

const IDLE_PER_BUSY = 5; // a page that is slow to make is asked for less often
const USERS_OWN = ["open"];

function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (!(old instanceof Element)) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches(".chart")) return old.setAttribute("data-figures", fresh.dataset.figures);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (USERS_OWN.includes(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

// A child with an id is matched by it, so that a row stays the same element when others arrive above it.
function patchChildren(old, fresh) {
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const byId = new Map([...old.children].map((child) => [child.id, child]));
  for (const [id, child] of byId) if (id && !wanted.has(id)) child.remove();
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? byId.get(child.id) : next && !next.id && next;
    if (match && match === next) next = next.nextSibling;
    else old.insertBefore(match || child, next);
    if (match) patch(match, child);
  }
  while (next?.nextSibling) next.nextSibling.remove();
  next?.remove();
}

async function refresh() {
  const address = location.href;
  const answer = await fetch(address, { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(30_000) });
  if (answer.redirected) return location.reload(); // the token was revoked
  if (answer.status === 404) return location.reload(); // what the page shows was pruned
  if (!answer.ok) throw new Error(answer.statusText);
  const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
  if (address !== location.href) return; // a filter was changed meanwhile
  const focused = document.activeElement;
  document.title = fresh.title;
  for (const part of ["main", "#activity"]) patch(document.querySelector(part), fresh.querySelector(part));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // moving an element blurs it
  drawCharts();
}

async function keepCurrent() {
  const until = (event) => new Promise((done) => document.addEventListener(event, done, { once: true }));
  let busyMs = 0;
  for (let seconds; (seconds = Number(document.querySelector("main").dataset.refresh)); ) {
    await new Promise((done) => setTimeout(done, Math.max(1000 * seconds, Math.min(IDLE_PER_BUSY * busyMs, 15_000))));
    if (document.hidden) await until("visibilitychange");
    const began = performance.now();
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
    busyMs = performance.now() - began;
  }
}

// A filter is applied without loading a page, so that the arrow keys can step through its choices.
document.addEventListener("change", ({ target }) => {
  if (!target.matches("form.filters select")) return;
  const chosen = [...new FormData(target.form)].filter(([, value]) => value);
  history.pushState(null, "", `?${new URLSearchParams(chosen)}`);
  refresh().catch(() => location.reload());
});

// After Back, a browser shows the filters as they were last set, which is not what the address applies.
addEventListener("popstate", () => location.reload());
addEventListener("pageshow", () => document.querySelector("form.filters")?.reset());

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const text = target.nextElementSibling;
  getSelection().selectAllChildren(text); // all that can be done where the clipboard is closed, as over plain HTTP
  target.textContent = await Promise.resolve()
    .then(() => navigator.clipboard.writeText(text.textContent))
    .then(() => "Copied", () => "Selected");
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

document.querySelector(".error")?.scrollIntoView({ block: "center" });
document.querySelector("[aria-invalid]")?.focus();
drawCharts();
keepCurrent();
