// Draws one plot of `figures.py` with uPlot, and finds the point that a person is pointing at.

import { axesOf, xRangeOf, yRangeOf } from "./axes.js";

export const DRAG = 6; // Pixels. A shorter move is a click.
const HEIGHT = 200;
const REACH = 40; // How far from a trial's point, in pixels, the pointer still means it.

// For each role of a trace or a mark: its colour in `style.css`, its look, and its words in the key.
const ROLES = {
  kept: { colour: "accent", width: 1.5 },
  lost: { colour: "faint", width: 1, words: "done again after a restart" },
  validation: { colour: "violet", width: 1, dots: 7, words: "validation" },
  trial: { colour: "trial", width: 1 },
  best: { colour: "accent", width: 2.5, words: "best trial" },
  dot: { colour: "trial", dots: 8 },
  "best-dot": { colour: "accent", dots: 11, words: "best trial" },
  "failed-dot": { colour: "bad", dots: 8, words: "failed" },
  front: { colour: "accent", dots: 11, words: "on the Pareto front" },
  stage: { colour: "accent", width: 2.5 },
  run: { width: 1.75 },
  unsmoothed: { width: 1, alpha: 0.25 },
  clone: { colour: "violet", reach: 1, words: "cloned" },
  restart: { colour: "warn", reach: 1, words: "restart" },
  "not-finite": { colour: "bad", reach: 0.08, words: "NaN or infinite" },
  failed: { colour: "bad", reach: 0.08, words: "failed with no score" },
};

// The entries of a plot's key. Marks that stand for trials are counted.
export function keyOf({ traces, marks = [], parameter }) {
  const roles = new Set([...traces, ...marks].map(({ role }) => role));
  const wordsFor = (role) => {
    const own = parameter ? marks.filter((mark) => mark.role === role) : [];
    const total = own.reduce((sum, { count = 1 }) => sum + count, 0);
    return total ? `${total} ${ROLES[role].words}` : ROLES[role].words;
  };
  const runs = traces.filter(({ role }) => role === "run");
  return [
    ...runs.map(({ role, trials, colour }) => ({ role, words: trials[0], colour })),
    ...[...roles].map((role) => ({ role, words: wordsFor(role) })).filter(({ words }) => words),
  ];
}

// `view` has the ranges `x` and `y`. Either may be missing, and then fits the points.
export function createChart(area, plot, { view, logY, onPoint, onZoom }) {
  const style = getComputedStyle(area);
  const look = {
    font: (scale = 1) => `${11 * scale}px ${style.fontFamily}`,
    colour: (name) => style.getPropertyValue(`--${name}`),
  };
  const within = (range, value) => !range || (range[0] <= value && value <= range[1]);
  const drawn = pointsOf(plot.traces)
    .filter(({ x, y }) => (!logY || y > 0) && within(view.x, x) && within(view.y, y))
    .sort((a, b) => a.x - b.x);
  const points = drawn.filter(({ trace }) => trace.role !== "unsmoothed");
  const marks = plot.marks ?? [];
  const xRange = view.x ?? xRangeOf(plot, [...drawn, ...marks].map(({ x }) => x));
  const chart = new uPlot(
    {
      width: area.clientWidth,
      height: HEIGHT,
      padding: [8, 16, 0, drawn.length ? 0 : 16], // With no points there is no y axis.
      legend: { show: false },
      cursor: {
        x: false,
        y: false,
        points: { show: false },
        drag: { x: true, y: Boolean(plot.parameter), uni: 20, dist: DRAG, setScale: false },
      },
      scales: {
        x: { time: false, distr: plot.log_x ? 3 : 1, range: () => xRange },
        y: logY ? { distr: 3 } : { range: (_, low, high) => view.y ?? yRangeOf(low, high) },
      },
      axes: axesOf(plot, logY, look),
      series: [{}, ...plot.traces.map((trace) => seriesOf(trace, look.colour))],
      hooks: {
        draw: [(chart) => drawMarks(chart, plot, look)],
        setSelect: [({ select }) => select.width && zoomTo(select)],
      },
    },
    align(plot.traces, drawn),
    area,
  );

  function zoomTo({ left, top, width, height }) {
    const x = [left, left + width].map((at) => chart.posToVal(at, "x"));
    const y = [top + height, top].map((at) => chart.posToVal(at, "y"));
    onZoom({ x, y });
  }

  // Zooms in on a point, or else on the middle.
  function closeIn(chosen) {
    const { clientWidth: width, clientHeight: height } = chart.over;
    const [left, top] = chosen ? place(chosen) : [width / 2, height / 2];
    zoomTo({ left: left - width / 8, top: top - height / 8, width: width / 4, height: height / 4 });
  }

  const ring = Object.assign(document.createElement("div"), { className: "ring", hidden: true });
  const place = ({ x, y }) => [chart.valToPos(x, "x"), chart.valToPos(y, "y")];
  function point(chosen = null) {
    ring.hidden = !chosen;
    // uPlot works out its scales in a microtask.
    if (chosen) queueMicrotask(() => (ring.style.translate = `${place(chosen).join("px ")}px`));
    onPoint(chosen);
  }
  chart.over.append(ring);
  chart.over.onmouseleave = () => point(null);
  chart.over.onmousemove = ({ offsetX, offsetY }) => {
    let [nearest, least] = [null, Infinity];
    for (const candidate of points) {
      const [left, top] = place(candidate);
      const distance = Math.hypot(left - offsetX, top - offsetY);
      if (distance < least) [nearest, least] = [candidate, distance];
    }
    point(nearest?.trial && least > REACH ? null : nearest);
  };

  function fit() {
    const width = area.clientWidth;
    if (width && width !== chart.width) chart.setSize({ width, height: HEIGHT });
  }
  return { points, point, closeIn, fit, destroy: () => chart.destroy() };
}

function pointsOf(traces) {
  return traces.flatMap((trace) =>
    trace.x.map((x, at) => {
      const trial = trace.trials?.[at] ?? trace.trials?.[0];
      return { x, y: trace.y[at], trace, trial };
    }),
  );
}

// uPlot wants one column of x for all series. A trace may have an x twice, which takes two rows.
function align(traces, points) {
  const xs = [];
  const columns = new Map(traces.map((trace) => [trace, []]));
  for (const { x, y, trace } of points) {
    const column = columns.get(trace);
    if (xs.at(-1) !== x || column.length === xs.length) xs.push(x);
    column[xs.length - 1] = y;
  }
  return [xs, ...[...columns.values()].map((column) => xs.map((_, at) => column[at] ?? null))];
}

function seriesOf({ role, x, colour: run }, colour) {
  const { colour: name = `run-${run}`, width, alpha = 1, dots = x.length === 1 ? 6 : 0 } = ROLES[role];
  return {
    stroke: colour(name),
    width,
    alpha,
    spanGaps: true,
    points: { show: dots > 0, size: dots, fill: colour(name), width: 0 },
    ...(!width && { paths: () => null }),
  };
}

function drawMarks(chart, { marks = [], parameter }, { font, colour }) {
  const { ctx, bbox } = chart;
  const counts = new Map();
  ctx.save();
  for (const { role, x, count = 1 } of marks) {
    const { colour: name, reach } = ROLES[role];
    const left = chart.valToPos(x, "x", true);
    if (left < bbox.left || left > bbox.left + bbox.width) continue;
    ctx.strokeStyle = colour(name);
    ctx.lineWidth = (reach < 1 ? 2 : 1) * devicePixelRatio;
    ctx.setLineDash(reach < 1 ? [] : [4 * devicePixelRatio]);
    ctx.beginPath();
    ctx.moveTo(left, bbox.top + bbox.height);
    ctx.lineTo(left, bbox.top + bbox.height * (1 - reach));
    ctx.stroke();
    const near = [...counts.keys()].find((other) => Math.abs(other - left) <= ctx.lineWidth) ?? left;
    if (parameter) counts.set(near, (counts.get(near) ?? 0) + count);
  }
  // Ticks that cover each other get their number above them.
  ctx.font = font(devicePixelRatio);
  Object.assign(ctx, { fillStyle: colour("bad"), textAlign: "center", textBaseline: "bottom" });
  const top = bbox.top + bbox.height * (1 - ROLES.failed.reach);
  for (const [left, count] of counts) if (count > 1) ctx.fillText(`×${count}`, left, top);
  ctx.restore();
}
