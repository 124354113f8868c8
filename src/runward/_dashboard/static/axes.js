// The ranges, ticks and labels of a chart's axes.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 7 });
const WHOLE_STEPS = Array.from({ length: 45 }, (_, at) => [1, 2, 5][at % 3] * 10 ** Math.floor(at / 3));
const NARROW = 1e-3; // Of a range, as a share of its values' size.
const FLAT = 1e-12;
const LABEL_ROOM = 48; // Pixels. With less for each value, only some values get a label.
const LABEL_GAP = 8;

export function format(value, digits = 5) {
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e9) return value.toLocaleString("en");
  const rounded = Number(value.toPrecision(digits));
  return size < 1e-3 || size >= 1e9 ? rounded.toExponential() : String(rounded);
}

// The digits that tell values in this range apart.
export function digitsFor([low, high]) {
  const lost = Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low));
  return Number.isFinite(lost) ? Math.max(5, Math.min(15, Math.ceil(lost) + 3)) : 5;
}

export function boundsOf(values) {
  const widened = ([low, high], value) => [Math.min(low, value), Math.max(high, value)];
  return values.reduce(widened, [Infinity, -Infinity]);
}

export function xRangeOf({ labels, log_x: isLog }, xs) {
  if (labels) return [-0.5, labels.length - 0.5];
  if (!xs.length) return [1, 2];
  const [low, high] = boundsOf(xs);
  if (isLog) return [low / 1.3, high * 1.3];
  const margin = low === high ? Math.abs(low) || 1 : (high - low) / 20;
  return [low - margin, high + margin];
}

// uPlot's own range can have no height if the values are nearly equal.
export function yRangeOf(low, high) {
  if (low === null) return [null, null];
  const share = (high - low) / Math.max(Math.abs(low), Math.abs(high));
  if (share < FLAT) return uPlot.rangeNum(low, low, 0.1, true);
  if (share < NARROW) return [low - (high - low) / 10, high + (high - low) / 10];
  return uPlot.rangeNum(low, high, 0.1, true);
}

export function axesOf(plot, logY, look) {
  const [font, colour] = [look.font(), look.colour];
  const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font });
  const widthOf = (text) => ruler.measureText(text).width;
  const grid = { stroke: colour("grid"), width: 1 };
  const axis = { stroke: colour("quiet"), font, grid, ticks: { show: false }, values: numbers };
  const logarithmic = { filter: decades, grid: { ...grid, filter: decades } };
  const size = (_, labels) => Math.max(56, 12 + Math.max(0, ...(labels ?? []).map(widthOf)));
  return [
    { ...axis, size: 26, ...(plot.log_x ? logarithmic : xTicks(plot, widthOf)) },
    { ...axis, size, ...(logY && { grid: logarithmic.grid }) },
  ];
}

function xTicks({ labels, parameter, along }, widthOf) {
  const space = (_, __, low, high) => 70 + 7 * (digitsFor([low, high]) - 5);
  if (!labels) return parameter || along === "second" ? { space } : { space, incrs: WHOLE_STEPS };
  function values(_, ticks, __, room) {
    const shown = ticks.map((tick) => labels[tick] ?? "");
    return shortened(shown, (text) => widthOf(text) <= room - LABEL_GAP);
  }
  return { incrs: WHOLE_STEPS, space: LABEL_ROOM, values };
}

// A label that is too long keeps the part where it differs from the label that is most like it.
function shortened(labels, fits) {
  const cut = (label, prefix = "") => {
    const others = labels.filter((other) => other !== label);
    const differsAt = Math.max(0, ...others.map((other) => commonLength(label, other)));
    for (let length = label.length; length > 0; length--) {
      const start = Math.max(0, Math.min(differsAt + Math.min(3, length), label.length) - length);
      const part = label.slice(start, start + length);
      const text = prefix + (start ? "…" : "") + part + (start + length < label.length ? "…" : "");
      if (fits(text)) return text;
    }
    return prefix;
  };
  const short = labels.map((label) => cut(label));
  const areApart = new Set(short).size === new Set(labels).size;
  return areApart ? short : labels.map((label, at) => label && cut(label, `${at + 1}:`));
}

function commonLength(one, other) {
  let length = 0;
  while (length < one.length && one[length] === other[length]) length++;
  return length;
}

// Keeps the ticks at powers of ten or, where there are too few of those, some of the others.
function decades(_, ticks) {
  const isDecade = (tick) => Math.abs(Math.log10(tick) - Math.round(Math.log10(tick))) < 1e-9;
  const isSpaced = (_, at) => at % Math.ceil(ticks.length / 4) === 0;
  const isShown = ticks.filter(isDecade).length < 2 ? isSpaced : isDecade;
  return ticks.map((tick, at) => (isShown(tick, at) ? tick : null));
}

function numbers(_, ticks) {
  const digits = digitsFor(boundsOf(ticks.filter((tick) => tick !== null)));
  return ticks.map((tick) => {
    if (tick === null) return "";
    const [short, long] = [COMPACT.format(tick), format(tick, digits)];
    const isLarge = Math.abs(tick) >= 1e4 && Math.abs(tick) < 1e15;
    return isLarge && digits === 5 && short.length < 7 ? short : long;
  });
}
