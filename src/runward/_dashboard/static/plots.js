// The plots of a page: a figure for each, with its caption, its readout and its controls.

import { createChart, format, keyOf } from "./chart.js";
import { fetchWithToken } from "./token.js";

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
  const reports = zoomed() ?? reportsIn(plots);
  for (const plot of plots) figures.get(plot.title).update(plot, plot.parameter ? null : reports);
}

// Plots over reports share their x axis, so that one can be read against another.
function reportsIn(plots) {
  const xs = plots
    .filter((plot) => !plot.parameter)
    .flatMap(({ traces, marks = [] }) => [...traces, ...marks].flatMap(({ x }) => x));
  return [0, xs.reduce((most, x) => Math.max(most, x), 1) * 1.01];
}

function latestOf({ traces, marks = [], parameter }) {
  if (parameter) return "";
  const own = traces.findLast((trace) => !trace.trials && trace.role !== "lost");
  const report = own?.x.at(-1) ?? 0;
  if (marks.some(({ role, x }) => role === "not-finite" && x > report)) return "not finite";
  return own ? format(own.y.at(-1)) : "";
}

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function zoomed() {
  const query = new URLSearchParams(location.search);
  const reports = ["first", "last"].map((name) => parseInt(query.get(name)));
  return reports[0] < reports[1] ? reports : null;
}

function zoom(...reports) {
  document.dispatchEvent(new CustomEvent("zoom", { detail: reports }));
}

function zoomTo(from, to) {
  const first = Math.max(0, Math.floor(from));
  zoom(first, Math.max(first + 2, Math.ceil(to)));
}

class Figure {
  #logY = false;
  #pointed = null;

  constructor(host, title) {
    this.sweep = host.dataset.sweep;
    this.readout = make("output", "quiet");
    this.reset = make("button", "small", "Zoom out");
    this.log = make("button", "small", "Log scale");
    this.area = make("div", "chart");
    this.key = make("ul", "key quiet");
    const caption = make("figcaption", "", make("b", "", title), this.readout, this.reset, this.log);
    this.element = make("figure", "card", caption, this.area, this.key);

    this.log.ariaLabel = `Log scale for ${title}`;
    this.area.tabIndex = 0;
    this.area.role = "application";
    this.area.ariaLabel = `${title}. Arrows step through the points, plus and minus zoom.`;
    this.area.onkeydown = (event) => this.#press(event);
    this.area.onblur = () => this.chart.point(null);
    this.area.onclick = () => this.#open();
    this.reset.onclick = this.area.ondblclick = () => zoom();
    this.log.onclick = () => {
      this.#logY = !this.#logY;
      this.draw();
    };
    new ResizeObserver(() => this.chart?.fit()).observe(this.area);
  }

  update(plot, range) {
    const drawn = JSON.stringify([plot, range]);
    if (drawn === this.drawn) return;
    Object.assign(this, { plot, range, drawn });
    this.draw();
  }

  draw() {
    const { plot, range } = this;
    const pointed = this.#pointed;
    this.reset.hidden = !range || !zoomed();
    this.log.ariaPressed = this.#logY;
    this.key.replaceChildren(...keyOf(plot).map(([role, words]) => make("li", role, words)));
    this.chart?.destroy();
    this.chart = createChart(this.area, plot, {
      range,
      logY: this.#logY,
      onPoint: (point) => this.#read(point),
      onZoom: zoomTo,
    });
    const again = ({ x, trace, trial }) =>
      x === pointed?.x && trace.role === pointed.trace.role && trial === pointed.trial;
    this.chart.point(this.chart.points.find(again) ?? null);
  }

  destroy() {
    this.chart.destroy();
    this.element.remove();
  }

  #read(point) {
    const { parameter, labels } = this.plot;
    this.#pointed = point;
    this.area.classList.toggle("leads", Boolean(point?.trial));
    if (point) {
      const x = parameter ? (labels?.[point.x] ?? format(point.x)) : point.x.toLocaleString("en");
      const where = `${format(point.y)} at ${parameter ?? "report"} ${x}`;
      this.readout.value = point.trial ? `${point.trial}: ${where}` : where;
    } else {
      this.readout.value = latestOf(this.plot);
    }
  }

  #open() {
    const trial = this.#pointed?.trial;
    if (trial) location.assign(`${this.sweep}/${encodeURIComponent(trial)}`);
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
      Enter: () => this.#open(),
      "+": () => this.#closeIn(),
      "-": () => zoom(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  #closeIn() {
    if (!this.range) return;
    const [first, last] = this.range;
    const middle = this.#pointed?.x ?? (first + last) / 2;
    zoomTo(middle - (last - first) / 8, middle + (last - first) / 8);
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const figure of figures.values()) figure.draw();
});
