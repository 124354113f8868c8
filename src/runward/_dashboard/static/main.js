// Keeps the page live. The server renders everything but the plots, and the address holds all the
// state, so every change is the same step: fetch the address again, and morph the page to match.

import { setParameter, toggleParameter } from "./address.js";
import { copy, steer } from "./buttons.js";
import { morph, scrollToEnd } from "./morph.js";
import { refreshPlots } from "./plots.js";
import { authorization, fetchWithToken, keepToken } from "./token.js";

const REFRESH_MS = 2000;
const SLOWEST_MS = 30_000;
const REST_FACTOR = 10; // A page that is slow to make is asked for less often.

let timer;
let latest = new AbortController();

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
  timer = setTimeout(tell, SLOWEST_MS, "This page is out of date. The dashboard does not answer.");
  try {
    for (const part of parts) await part(signal);
    tell("");
  } catch (error) {
    if (signal.aborted) return;
    const why = error instanceof TypeError ? "The dashboard is out of reach." : error.message;
    tell(`This page is out of date. ${why}`);
  }
  const rest = document.hidden ? SLOWEST_MS : REST_FACTOR * (performance.now() - started);
  clearTimeout(timer);
  timer = setTimeout(refreshWhatShows, Math.max(REFRESH_MS, Math.min(rest, SLOWEST_MS)));
}

// A tab in the background still shows its title.
const refreshWhatShows = () => (document.hidden ? refresh([refreshPage]) : refresh());

function follow(link) {
  const wanted = new URL(link.href).searchParams;
  for (const name of link.dataset.inPlace.split(" ")) setParameter(name, ...wanted.getAll(name));
  link.closest("section")?.querySelector(".short")?.scrollTo({ top: 0 });
  link.closest(".pager")?.closest("section, main").scrollIntoView();
  refresh();
}

document.addEventListener("click", (event) => {
  const { target } = event;
  const link = target.closest("a[data-in-place]");
  if (target.matches("[data-post]")) steer(target).then(() => refresh());
  if (target.matches("[data-copy]")) copy(target);
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    follow(link);
  }
});

// `data-resets` names the parameters that mean nothing once a control has changed.
document.addEventListener("input", ({ target }) => {
  if (target.type === "checkbox") toggleParameter(target.name, target.value, target.checked);
  else setParameter(target.name, target.value);
  const stale = target.closest("[data-resets]")?.dataset.resets.split(" ") ?? [];
  for (const name of stale) setParameter(name);
  refresh();
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});

document.addEventListener("viewchange", () => refresh([refreshPlots, refreshPage]));

document.addEventListener("visibilitychange", () => document.hidden || refresh());

// A token that the server did not accept, as in an old bookmark, must not replace the one we have.
const placeholder = document.getElementById("loading");
const token = new URLSearchParams(location.search).get("token");
if (token && !placeholder) keepToken(token);
// The token leaves the address, so that it is in no screenshot and no link that gets shared.
if (token) setParameter("token");
if (placeholder) loadPage(placeholder);

document.querySelectorAll("[data-follows]").forEach(scrollToEnd);
refresh([refreshPlots]);
