"use strict";
// Names from the trace reach the page only through textContent and fillText.
const byId = (id) => document.getElementById(id);
const { title, headline, summary, diagnosis, timeline, tables } = JSON.parse(byId("data").textContent);
const suspects = new Set(diagnosis.suspects);

const COLOURS = {
  all_reduce: "#0072b2",
  all_gather: "#009e73",
  reduce_scatter: "#e69f00",
  all_to_all: "#cc79a7",
  broadcast: "#7a5cc9",
  reduce: "#17becf",
  gather: "#b5b500",
  scatter: "#d55e00",
  send: "#8c6d31",
  recv: "#a3324f",
  barrier: "#444444",
  unknown: "#8894a5",
};
const [INK, QUIET, RULE, ALARM, COMPUTING] = ["#1c2430", "#5a6575", "#e3e7ec", "#c0392b", "#b9c2cd"];

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

const TIME_UNITS = ["ns", "µs", "ms", "s"];
const powerOf = (value, base, units) => Math.min(units.length - 1, Math.floor(Math.log(Math.max(value, 1)) / Math.log(base) + 1e-9));

function scaled(value, base, units) {
  const power = powerOf(value, base, units);
  return `${Number((value / base ** power).toPrecision(4))} ${units[power]}`;
}
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const rate = (bytesPerSecond) => scaled(bytesPerSecond, 1000, ["B/s", "kB/s", "MB/s", "GB/s"]);
const time = (ns) => (timeline.timed ? scaled(ns, 1000, TIME_UNITS) : `${Math.round(ns)} nodes`);
const seconds = (value) => (value > 0 ? time(value * 1e9) : "0");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const largest = (values, least = 0) => values.reduce((a, b) => Math.max(a, b), least);
const total = (values) => values.reduce((a, b) => a + b, 0);

// Sizes the canvas for the screen's pixels, and returns its context.
function penFor(canvas, width, height) {
  // Browsers refuse a canvas that is much taller than this.
  const scale = Math.min(devicePixelRatio, 16000 / height);
  Object.assign(canvas, { width: width * scale, height: height * scale });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  return Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
}
