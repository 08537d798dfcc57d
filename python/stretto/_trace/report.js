"use strict";
// Names from the trace reach the page only through textContent and fillText.
const byId = (id) => document.getElementById(id);
const { title, headline, summary, findings, timeline } = JSON.parse(byId("data").textContent);

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function scaled(value, base, units) {
  const power = Math.min(units.length - 1, Math.floor(Math.log(Math.max(value, 1)) / Math.log(base) + 1e-9));
  return `${Number((value / base ** power).toPrecision(4))} ${units[power]}`;
}
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const time = (ns) => (timeline.timed ? scaled(ns, 1000, ["ns", "µs", "ms", "s"]) : `${Math.round(ns)} nodes`);

function table(parent, head, rows) {
  const element = add(parent, "table");
  const first = add(element, "tr");
  head.forEach((text) => add(first, "th", text));
  return rows.map((cells) => {
    const row = add(element, "tr");
    return cells.map((text) => add(row, "td", text));
  });
}

function showText() {
  byId("title").textContent = document.title = title;
  const { exposed_seconds: exposed, hidden_seconds: hidden } = summary;
  const overlap = exposed + hidden > 0 ? `; ${time(exposed * 1e9)} exposed, ${time(hidden * 1e9)} hidden` : "";
  [`${headline}${overlap}.`, ...summary.notes].forEach((note) => add(byId("notes"), "p", note, "quiet"));
  findings.forEach((finding) => add(byId("findings"), "p", finding.text, "finding"));
  if (!findings.length) add(byId("findings"), "p", "No mismatch, stuck call, dead rank or straggler.");
  const tables = {
    operation: summary.by_operation.map((row) => [row.operation, row]),
    group: summary.by_group.map((row) => [row.group + (row.stream && `/${row.stream}`), row]),
    size: summary.by_size.map((row) => [`to ${size(row.most_bytes)}`, row]),
  };
  for (const [name, rows] of Object.entries(tables)) {
    const cells = ([key, row]) => [key, row.calls, size(row.bytes), summary.timed ? time(row.seconds * 1e9) : "–"];
    table(byId("tables"), [name, "calls", "bytes", "time"], rows.map(cells));
  }
}

function showMatrix() {
  const sent = timeline.ranks.map((rank) => new Map(rank.sent));
  const takers = [...new Set(sent.flatMap((row) => [...row.keys()]))].sort((a, b) => a - b);
  if (!takers.length || takers.length > 256) return add(byId("matrix"), "p", "There are too many ranks to show.");
  const values = sent.map((row) => takers.map((taker) => row.get(taker) ?? 0));
  const most = Math.max(1, ...values.map((row) => Math.max(...row)));
  const rows = values.map((row, i) => [`rank ${timeline.ranks[i].rank}`, ...row.map((n) => (n ? size(n) : "–"))]);
  table(byId("matrix"), ["from \\ to", ...takers], rows).forEach((cells, i) => {
    cells.slice(1).forEach((cell, j) => (cell.style.background = `rgb(70 140 220 / ${(0.5 * values[i][j]) / most})`));
  });
}

function showTimeline() {
  const [LEFT, TOP, MOST_HEIGHT] = [220, 22, 15000];
  const PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a5cc9", "#8c6d31", "#b5b500", "#555", "#17becf"];
  const colours = new Map(summary.by_operation.map((row, i) => [row.operation, PALETTE[i]]));
  colours.forEach((colour, name) => (add(byId("legend"), "span", name).style.borderColor = colour));
  const rows = timeline.ranks.flatMap((rank) => {
    const own = rank.rows.map((name) => ({ name: `rank ${rank.rank} · ${name}`, bars: [] }));
    for (const [row, begin, end, waited, number, ...texts] of rank.bars) {
      const [operation, call, label, state] = texts.map((index) => timeline.texts[index]);
      own[row].bars.push({ begin, end, waited, number, operation, call, label, state });
    }
    return own.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  });
  if (timeline.ranks.some((rank) => rank.bars.length < rank.calls)) byId("hint").append(" Only the last calls are drawn.");
  if (!timeline.timed) byId("hint").append(" This trace has no times, so the axis gives only the order.");
  const bars = rows.flatMap((row) => row.bars);
  const first = bars.reduce((least, bar) => Math.min(least, bar.begin), bars[0]?.begin ?? 0);
  const whole = [first, bars.reduce((most, bar) => Math.max(most, bar.end), first + 1)];
  const canvas = byId("timeline");
  const pitch = Math.min(20, MOST_HEIGHT / Math.max(rows.length, 1));
  let [from, to] = whole;
  let width = 0;
  const xOf = (ns) => LEFT + ((ns - from) / (to - from)) * (width - LEFT - 6);
  const timeAt = (x) => from + ((x - LEFT) / (width - LEFT - 6)) * (to - from);

  function drawBar(pen, bar, y) {
    const [left, right] = [Math.max(xOf(bar.begin), LEFT), Math.min(xOf(bar.end), width)];
    const waited = bar.waited < 0 ? Infinity : Math.max(xOf(bar.waited), left);
    const length = Math.max(right - left, 1.5);
    pen.fillStyle = colours.get(bar.operation);
    pen.globalAlpha = 0.45;
    pen.fillRect(left, y + 2, length, pitch - 4);
    pen.globalAlpha = 1;
    if (waited <= right) pen.fillRect(waited, y + 2, left + length - waited, pitch - 4);
    if (bar.state !== "done") pen.strokeRect(left, y + 2, length, pitch - 4);
  }

  function draw() {
    width = Math.max(byId("chart").clientWidth, 480);
    const height = TOP + rows.length * pitch;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "12px system-ui, sans-serif", strokeStyle: "#d00000", lineWidth: 2 });
    for (let tick = 0; tick < 6; tick++) {
      const span = (tick * (to - from)) / 6;
      pen.fillStyle = "#e3e7ec";
      pen.fillRect(xOf(from + span), 0, 1, height);
      pen.fillStyle = "#5a6575";
      pen.fillText(tick ? `+${time(span)}` : time(from), xOf(from + span) + 4, 13);
    }
    rows.forEach((row, i) => {
      const y = TOP + i * pitch;
      pen.fillStyle = "#1c2430";
      pen.fillText(row.name.length > 36 ? `${row.name.slice(0, 35)}…` : row.name, 0, y + 14, LEFT - 8);
      for (const bar of row.bars) if (bar.end >= from && bar.begin <= to) drawBar(pen, bar, y);
    });
  }

  function view(begin, span) {
    span = Math.min(Math.max(span, 10), whole[1] - whole[0]);
    from = Math.min(Math.max(begin, whole[0]), whole[1] - span);
    to = from + span;
    draw();
  }
  const zoom = (factor, at) => view(at - (at - from) * factor, (to - from) * factor);

  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(event.deltaY > 0 ? 1.3 : 1 / 1.3, timeAt(event.offsetX));
  };
  canvas.onkeydown = ({ key }) => {
    const [factor, shift] = { "+": [0.5, 0], "=": [0.5, 0], "-": [2, 0], ArrowLeft: [1, -0.2], ArrowRight: [1, 0.2] }[key] ?? [1, 0];
    view(from + (to - from) * (shift + (1 - factor) / 2), (to - from) * factor);
  };
  canvas.ondblclick = () => view(0, Infinity);
  canvas.onpointermove = (event) => {
    if (event.buttons) return view(timeAt(LEFT - event.movementX), to - from);
    const near = (bar) => xOf(bar.begin) - 2 <= event.offsetX && event.offsetX <= xOf(bar.end) + 3;
    const row = rows[Math.floor((event.offsetY - TOP) / pitch)];
    const bar = row?.bars.findLast(near);
    if (!bar) return;
    byId("detail").textContent =
      `${row.name}: call ${bar.number}, ${bar.call}${bar.label && ` for ${bar.label}`}; ` +
      `${bar.state}, from ${time(bar.begin)} for ${time(bar.end - bar.begin)}`;
  };
  onresize = draw;
  draw();
}

showText();
showMatrix();
showTimeline();
