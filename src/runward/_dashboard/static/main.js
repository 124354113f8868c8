// Keeps the page live. The server renders everything but the plots, and the address holds all the
// state, so every change is the same step: fetch the address again, and morph the page to match.

import { morph } from "./morph.js";
import { refreshPlots } from "./plots.js";
import { authorization, fetchWithToken, keepToken } from "./token.js";

const REFRESH_MS = 2000;
const REST_FACTOR = 10; // A page that is slow to make is asked for less often.

let timer;
let latest = new AbortController();

function setParameter(name, value) {
  const url = new URL(location);
  if (value) url.searchParams.set(name, value);
  else url.searchParams.delete(name);
  history.replaceState(null, "", url);
}

function tell(trouble) {
  document.getElementById("trouble").textContent = trouble;
}

function show(type, text) {
  if (!type.startsWith("text/html")) throw new Error(text);
  const fresh = new DOMParser().parseFromString(text, "text/html");
  document.title = fresh.title;
  for (const part of ["nav", "main"]) morph(document.querySelector(part), fresh.querySelector(part));
}

async function refreshPage(signal) {
  const response = await fetchWithToken(location.href, { signal });
  show(response.headers.get("Content-Type"), await response.text());
}

// The request is synchronous so that the page is whole when it has loaded. That is when the browser
// scrolls to an anchor, or to where a person was before a reload.
function loadPage(placeholder) {
  const request = new XMLHttpRequest();
  request.open("GET", location.href, false);
  request.setRequestHeader("Authorization", authorization());
  try {
    request.send();
    show(request.getResponseHeader("Content-Type"), request.responseText);
  } catch (error) {
    placeholder.textContent = error.message;
  }
}

async function refresh(parts = [refreshPage, refreshPlots]) {
  clearTimeout(timer);
  latest.abort();
  const { signal } = (latest = new AbortController());
  const started = performance.now();
  try {
    for (const part of parts) await part(signal);
    tell("");
  } catch (error) {
    if (signal.aborted) return;
    const why = error instanceof TypeError ? "The dashboard is out of reach." : error.message;
    tell(`This page is out of date. ${why}`);
  }
  const rest = Math.min(15 * REFRESH_MS, REST_FACTOR * (performance.now() - started));
  timer = setTimeout(() => document.hidden || refresh(), Math.max(REFRESH_MS, rest));
}

async function post(button) {
  const { post: url, confirm: question } = button.dataset;
  if (button.ariaDisabled === "true" || (question && !confirm(question))) return;
  const response = await fetchWithToken(url, { method: "POST" }).catch(() => null);
  if (response?.status === 401) alert(await response.text());
  refresh(); // It shows whatever else stood in the way.
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-post]");
  const link = event.target.closest("a[data-in-place]");
  if (button) post(button);
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    history.replaceState(null, "", link.href);
    link.closest(".pager")?.previousElementSibling.scrollIntoView();
    refresh();
  }
});

document.addEventListener("input", ({ target }) => {
  setParameter(target.name, target.value);
  setParameter("page", null);
  refresh();
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});

document.addEventListener("zoom", ({ detail: [first, last] }) => {
  setParameter("first", first?.toString());
  setParameter("last", last?.toString());
  refresh([refreshPlots]);
});

document.addEventListener("visibilitychange", () => document.hidden || refresh());

// A token that the server did not accept, as in an old bookmark, must not replace the one we have.
const placeholder = document.getElementById("loading");
const token = new URLSearchParams(location.search).get("token");
if (token && !placeholder) keepToken(token);
// The token leaves the address, so that it is in no screenshot and no link that gets shared.
if (token) setParameter("token", null);
if (placeholder) loadPage(placeholder);

for (const log of document.querySelectorAll("[data-follows]")) log.scrollTop = log.scrollHeight;
refresh([refreshPlots]);
