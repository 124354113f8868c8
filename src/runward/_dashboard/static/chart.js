// Draws one plot of `plots.py` with uPlot, and finds the point that a person is pointing at.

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
  clone: { colour: "violet", reach: 1, words: "cloned" },
  restart: { colour: "warn", reach: 1, words: "restart" },
  "not-finite": { colour: "bad", reach: 0.08, words: "NaN or infinite" },
  failed: { colour: "bad", reach: 0.08, words: "failed with no score" },
};

export function format(value) {
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e9) return value.toLocaleString("en");
  const rounded = Number(value.toPrecision(5));
  return size < 1e-3 || size >= 1e9 ? rounded.toExponential() : String(rounded);
}

export function keyOf({ traces, marks = [] }) {
  const roles = new Set([...traces, ...marks].map(({ role }) => role));
  return [...roles].map((role) => [role, ROLES[role].words]).filter(([, words]) => words);
}

export function createChart(area, plot, { range, logY, onPoint, onZoom }) {
  const style = getComputedStyle(area);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const points = pointsOf(plot.traces)
    .filter(({ x, y }) => (!logY || y > 0) && (!range || (range[0] <= x && x <= range[1])))
    .sort((a, b) => a.x - b.x);
  const marks = plot.marks ?? [];
  const axis = {
    stroke: colour("quiet"),
    font: `11px ${style.fontFamily}`,
    grid: { stroke: colour("grid"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map((tick) => (tick === null ? "" : formatTick(tick))),
  };
  const xRange = range ?? extent(plot, [...points, ...marks]);
  const chart = new uPlot(
    {
      width: area.clientWidth,
      height: HEIGHT,
      padding: [8, 16, 0, points.length ? 0 : 16], // With no points there is no y axis.
      legend: { show: false },
      cursor: {
        x: false,
        y: false,
        points: { show: false },
        drag: { x: !plot.parameter, dist: 6, setScale: false },
      },
      scales: {
        x: { time: false, distr: plot.log_x ? 3 : 1, range: () => xRange },
        y: { distr: logY ? 3 : 1 },
      },
      axes: [
        { ...axis, size: 26, ...xAxis(plot, axis) },
        { ...axis, size: 56, grid: { ...axis.grid, ...(logY && { filter: decades }) } },
      ],
      series: [{}, ...plot.traces.map((trace) => seriesOf(trace, colour))],
      hooks: {
        draw: [(chart) => drawMarks(chart, marks, colour)],
        setSelect: [
          (chart) => {
            const { left, width } = chart.select;
            if (width) onZoom(chart.posToVal(left, "x"), chart.posToVal(left + width, "x"));
          },
        ],
      },
    },
    align(plot.traces, points),
    area,
  );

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
  return { points, point, fit, destroy: () => chart.destroy() };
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

function extent({ labels, log_x: isLog }, placed) {
  if (labels) return [-0.5, labels.length - 0.5];
  if (!placed.length) return [1, 2];
  const low = placed.reduce((least, { x }) => Math.min(least, x), Infinity);
  const high = placed.reduce((most, { x }) => Math.max(most, x), -Infinity);
  if (isLog) return [low / 1.3, high * 1.3];
  const margin = low === high ? Math.abs(low) || 1 : (high - low) / 20;
  return [low - margin, high + margin];
}

function xAxis({ labels, log_x: isLog, parameter }, { grid }) {
  if (isLog) return { filter: decades, grid: { ...grid, filter: decades } };
  if (parameter && !labels) return { space: 70 };
  const incrs = Array.from({ length: 45 }, (_, at) => [1, 2, 5][at % 3] * 10 ** Math.floor(at / 3));
  const values = (_, ticks) => ticks.map((tick) => labels[tick] ?? "");
  return { incrs, space: labels ? 40 : 70, ...(labels && { values }) };
}

const decades = (_, ticks) =>
  ticks.map((tick) => (Math.abs(Math.log10(tick) - Math.round(Math.log10(tick))) < 1e-9 ? tick : null));

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 7 });

function formatTick(tick) {
  if (Math.abs(tick) < 1e4 || Math.abs(tick) >= 1e15) return format(tick);
  const [short, long] = [COMPACT.format(tick), format(tick)];
  return short.length < 7 ? short : long;
}

function seriesOf({ role, x }, colour) {
  const { colour: name, width, dots = x.length === 1 ? 6 : 0 } = ROLES[role];
  return {
    stroke: colour(name),
    width,
    spanGaps: true,
    points: { show: dots > 0, size: dots, fill: colour(name), width: 0 },
    ...(!width && { paths: () => null }),
  };
}

function drawMarks(chart, marks, colour) {
  const { ctx, bbox } = chart;
  ctx.save();
  for (const { role, x } of marks) {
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
  }
  ctx.restore();
}
