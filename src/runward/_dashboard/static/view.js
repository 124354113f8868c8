// How each plot is viewed, as the address has it. Curves share one zoom, for which the server reads
// their reports again. A plot against a parameter has its own.

import { parameters, setParameter, toggleParameter } from "./address.js";

const changed = () => document.dispatchEvent(new Event("viewchange"));

export const isLogScale = ({ title }) => parameters("log_scale").includes(title);

export function setLogScale({ title }, isOn) {
  toggleParameter("log_scale", title, isOn);
  changed();
}

// Returns the ranges `x` and `y`, or null.
export function zoomOf(plot) {
  if (!plot.parameter) {
    const x = ["first", "last"].map((name) => parseInt(parameters(name)[0]));
    return x[0] < x[1] ? { x } : null;
  }
  const own = parameters("zoom").find((zoom) => titleIn(zoom) === plot.title) ?? "";
  const [left, right, bottom, top] = own.split(",").map(Number);
  return left < right ? { x: [left, right], ...(bottom < top && { y: [bottom, top] }) } : null;
}

export function setZoom(plot, ranges = null) {
  if (plot.parameter) {
    const others = parameters("zoom").filter((zoom) => titleIn(zoom) !== plot.title);
    setParameter("zoom", ...others, ranges ? [...ranges.x, ...ranges.y, plot.title].join() : "");
  } else {
    const first = ranges && Math.max(0, Math.floor(ranges.x[0]));
    setParameter("first", first ?? "");
    setParameter("last", ranges ? Math.max(first + 2, Math.ceil(ranges.x[1])) : "");
  }
  changed();
}

const titleIn = (zoom) => zoom.split(",").slice(4).join();
