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
  if (old.matches("form.filters")) return;
  if (old.matches(".chart")) return old.setAttribute("data-figures", fresh.dataset.figures);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (USERS_OWN.includes(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  after.forEach((child, i) => (before[i] ? patch(before[i], child) : old.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

async function refresh() {
  const answer = await fetch(location.href, { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(30_000) });
  if (answer.redirected) return location.reload(); // the token was revoked
  if (!answer.ok) throw new Error(answer.statusText);
  const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
  document.title = fresh.title;
  for (const part of ["main", "#activity"]) patch(document.querySelector(part), fresh.querySelector(part));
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

document.addEventListener("change", ({ target }) => {
  if (target.matches("form.filters select")) target.form.requestSubmit();
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const text = target.nextElementSibling;
  getSelection().selectAllChildren(text); // all that can be done where the clipboard is closed, as over plain HTTP
  target.textContent = await Promise.resolve()
    .then(() => navigator.clipboard.writeText(text.textContent))
    .then(() => "Copied", () => "Selected");
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

document.querySelector("[aria-invalid]")?.focus();
drawCharts();
keepCurrent();
