// The plots of a page: a figure for each, with its caption, its readout and its controls.

import { boundsOf, digitsFor, format } from "./axes.js";
import { createChart, DRAG, keyOf } from "./chart.js";
import { fetchWithToken } from "./token.js";
import { isLogScale, setLogScale, setZoom, zoomOf } from "./view.js";

const DOUBLE_CLICK_MS = 500;

const figures = new Map();
let shown = null;

export async function refreshPlots(signal) {
  const host = document.getElementById("plots");
  if (!host) return;
  const response = await fetchWithToken(host.dataset.source + location.search, { signal });
  const text = await response.text();
  if (!response.ok) throw new Error(JSON.parse(text).error);
  if (text + location.search === shown && host.hasChildNodes()) return;
  if (host.querySelector(".chart:active")) return; // A person is dragging out a zoom.
  shown = text + location.search;
  show(host, JSON.parse(text));
}

function show(host, { plots, note }) {
  const before = new Map(figures);
  figures.clear();
  for (const { title } of plots) figures.set(title, before.get(title) ?? new Figure(host, title));
  for (const [title, figure] of before) if (!figures.has(title)) figure.destroy();

  host.querySelector(".note")?.remove();
  [...figures.values()].forEach(({ element }, at) => {
    if (host.children[at] !== element) host.insertBefore(element, host.children[at] ?? null);
  });
  if (note) host.append(make("p", plots.length ? "note quiet" : "note card empty", note));
  const shared = sharedRange(plots);
  for (const plot of plots) figures.get(plot.title).update(plot, shared);
}

// Curves share their x axis, so that one can be read against another.
function sharedRange(plots) {
  const xs = plots
    .filter((plot) => !plot.parameter)
    .flatMap(({ traces, marks = [] }) => [...traces, ...marks].flatMap(({ x }) => x));
  return [0, Math.max(0, boundsOf(xs)[1]) * 1.01 || 1];
}

function latestOf({ traces, marks = [], parameter }, digits) {
  if (parameter || traces.some(({ role }) => role === "run")) return "";
  const own = traces.findLast((trace) => !trace.trials && trace.role !== "lost");
  const report = own?.x.at(-1) ?? 0;
  if (marks.some(({ role, x }) => role === "not-finite" && x > report)) return "not finite";
  return own ? format(own.y.at(-1), digits) : "";
}

function keyEntry({ role, words, colour }) {
  const entry = make("li", role, words);
  if (colour !== undefined) entry.dataset.colour = colour;
  return entry;
}

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

class Figure {
  #pointed = null;
  #pressedAt = null;
  #opening;

  constructor(host, title) {
    this.parent = host.dataset.parent;
    this.readout = make("output", "quiet");
    this.reset = make("button", "small", "Zoom out");
    this.log = make("button", "small", "Log scale");
    this.area = make("div", "chart");
    this.key = make("ul", "key quiet");
    const name = Object.assign(make("b", "", title), { title });
    const caption = make("figcaption", "", name, this.readout, this.reset, this.log);
    this.element = make("figure", "card", caption, this.area, this.key);

    this.log.ariaLabel = `Log scale for ${title}`;
    this.area.tabIndex = 0;
    this.area.role = "application";
    this.area.ariaLabel = `${title}. Arrows step through the points, plus and minus zoom.`;
    this.area.onkeydown = (event) => this.#press(event);
    this.area.onblur = () => this.chart.point(null);
    this.area.onpointerdown = ({ x, y }) => {
      clearTimeout(this.#opening);
      this.#pressedAt = { x, y };
    };
    this.area.onclick = (event) => this.#click(event);
    this.reset.onclick = this.area.ondblclick = () => setZoom(this.plot);
    this.log.onclick = () => {
      setLogScale(this.plot, !isLogScale(this.plot));
      this.update(this.plot, this.shared);
    };
    new ResizeObserver(() => this.chart?.fit()).observe(this.area);
  }

  // `shared` is the range of x that all curves have, unless they are zoomed.
  update(plot, shared) {
    const view = zoomOf(plot) ?? (plot.parameter ? {} : { x: shared });
    const drawn = JSON.stringify([plot, view, isLogScale(plot)]);
    if (drawn === this.drawn) return;
    Object.assign(this, { plot, shared, view, drawn });
    this.draw();
  }

  draw() {
    const { plot, view } = this;
    const pointed = this.#pointed;
    this.reset.hidden = !zoomOf(plot);
    this.log.ariaPressed = isLogScale(plot);
    this.key.replaceChildren(...keyOf(plot).map(keyEntry));
    this.chart?.destroy();
    this.chart = createChart(this.area, plot, {
      view,
      logY: isLogScale(plot),
      onPoint: (point) => this.#read(point),
      onZoom: (ranges) => setZoom(plot, ranges),
    });
    const along = (axis) => this.chart.points.map((point) => point[axis]);
    this.digits = ["x", "y"].map((axis) => digitsFor(boundsOf(along(axis))));
    const again = ({ x, trace, trial }) =>
      x === pointed?.x && trace.role === pointed.trace.role && trial === pointed.trial;
    this.chart.point(this.chart.points.find(again) ?? null);
  }

  destroy() {
    this.chart.destroy();
    this.element.remove();
  }

  #read(point) {
    const { parameter, labels, along = "report" } = this.plot;
    const [xDigits, yDigits] = this.digits;
    this.#pointed = point;
    this.area.classList.toggle("leads", Boolean(point?.trial));
    if (point) {
      const x = labels?.[point.x] ?? format(point.x, xDigits);
      const where = `${format(point.y, yDigits)} at ${parameter ?? along} ${x}`;
      this.readout.value = point.trial ? `${point.trial}: ${where}` : where;
    } else {
      this.readout.value = latestOf(this.plot, yDigits);
    }
  }

  // A click opens a trial only once it has proved to be no drag, and no half of a double-click.
  #click({ x, y, detail: clicks }) {
    const moved = Math.hypot(x - this.#pressedAt?.x, y - this.#pressedAt?.y);
    if (clicks !== 1 || moved >= DRAG) return;
    const point = this.#pointed;
    this.#opening = setTimeout(() => this.#open(point), DOUBLE_CLICK_MS);
  }

  #open(point) {
    const path = point?.trial?.split("/").map(encodeURIComponent).join("/");
    if (path) location.assign(`${this.parent}/${path}`);
  }

  #press(event) {
    const { points } = this.chart;
    const at = points.indexOf(this.#pointed);
    const stride = event.shiftKey ? Math.ceil(points.length / 20) : 1;
    const step = (to) => this.chart.point(points[Math.max(0, Math.min(to, points.length - 1))]);
    const action = {
      ArrowLeft: () => step(at < 0 ? Infinity : at - stride),
      ArrowRight: () => step(at < 0 ? 0 : at + stride),
      Home: () => step(0),
      End: () => step(Infinity),
      Enter: () => this.#open(this.#pointed),
      "+": () => this.chart.closeIn(this.#pointed),
      "-": () => setZoom(this.plot),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const figure of figures.values()) figure.draw();
});
