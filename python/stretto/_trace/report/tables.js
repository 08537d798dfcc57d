
// A column is a title, a function that gives a row's cell, and whether that is text. Returns the
// rows' elements.
function table(parent, columns, rows, footer) {
  const element = add(add(parent, "div", "", "scrolls"), "table");
  const addRow = (section, tag, textOf) => {
    const row = add(section, "tr");
    columns.forEach((column) => add(row, tag, textOf(column), column[2] ? "text" : ""));
    return row;
  };
  addRow(add(element, "thead"), "th", ([name]) => name);
  const body = add(element, "tbody");
  if (footer) addRow(add(element, "tfoot"), "td", ([, cell]) => cell(footer));
  return rows.map((row) => addRow(body, "td", ([, cell]) => cell(row)));
}

const steadyPart = timeline.steps.length ? "the steady steps" : "the whole trace";

function drawWaitsOfManyRanks(parent, ranks, most) {
  const [LEFT, HEIGHT] = [70, 120];
  const width = Math.max(parent.clientWidth, 480);
  const pen = penFor(add(parent, "canvas"), width, HEIGHT + 20);
  const pitch = (width - LEFT) / ranks.length;
  const every = 2 ** Math.ceil(Math.log2(Math.max(50 / pitch, 1)));
  ranks.forEach(({ rank, waited }, i) => {
    const height = Math.max((HEIGHT * waited) / most, 1);
    pen.fillStyle = suspects.has(rank) ? ALARM : "#7fa8cf";
    pen.fillRect(LEFT + i * pitch, HEIGHT - height, Math.max(0.8 * pitch, 1), height);
    if (i % every === 0) Object.assign(pen, { fillStyle: QUIET }).fillText(rank, LEFT + i * pitch, HEIGHT + 11);
  });
  pen.fillStyle = QUIET;
  pen.fillText(seconds(most), 0, 7);
  pen.fillText("rank", 0, HEIGHT + 11);
}

function showWaited() {
  const MOST_ROWS = 16;
  const parent = byId("waited");
  byId("waited-section").hidden = !(summary.exposed_seconds > 0);
  const whole = new Map(summary.by_rank.map((row) => [row.rank, row.exposed_seconds]));
  let ranks = tables.ranks.map((row) => ({ ...row, whole: whole.get(row.rank) }));
  const most = largest(ranks.map((row) => row.waited), 1e-9);
  add(parent, "p", `The exposed time of each rank's calls in ${steadyPart}, which take ${seconds(tables.steady_seconds)}. A slow rank waits least.`, "quiet");
  const footer = { rank: "all", waited: total(ranks.map((row) => row.waited)), whole: summary.exposed_seconds, count: ranks.length };
  if (ranks.length > MOST_ROWS) {
    drawWaitsOfManyRanks(parent, ranks, most);
    add(parent, "p", "The ranks that wait least and most:", "quiet");
    ranks.sort((a, b) => a.waited - b.waited);
    ranks = [...ranks.slice(0, 4), ...ranks.slice(-4)];
  }
  const columns = [
    ["rank", (row) => row.rank],
    ["waited", (row) => seconds(row.waited)],
    ["share of the time", (row) => percent(row.waited / (row.count ?? 1) / tables.steady_seconds)],
  ];
  if (timeline.steps.length) columns.push(["in the whole trace", (row) => seconds(row.whole)]);
  if (ranks.some((row) => "bubble_rate" in row)) {
    columns.push(["in actions", (row) => ("computed" in row ? seconds(row.computed) : "")]);
    columns.push(["bubble rate", (row) => ("bubble_rate" in row ? percent(row.bubble_rate) : "")]);
  }
  table(parent, columns, ranks, footer).forEach((row, i) => {
    const share = (100 * ranks[i].waited) / most;
    row.cells[1].style.cssText = `min-width: 14em; background: linear-gradient(to right, #cfe0f0 ${share}%, transparent ${share}%)`;
  });
}

function showSlowest() {
  const calls = tables.slowest;
  byId("slowest-section").hidden = !calls.length;
  const measure = summary.exposed_seconds > 0 ? "that kept a rank waiting longest" : "that took longest";
  add(byId("slowest"), "p", `The calls in ${steadyPart} ${measure}. Click one to see it on the timeline.`, "quiet");
  const columns = [
    ["time", (row) => seconds(row.seconds)],
    ["rank", (row) => row.rank],
    ["call", (row) => row.call + (row.label && ` for ${row.label}`), true],
    ["in", (row) => row.where, true],
  ];
  if (calls.some((row) => row.site)) columns.push(["called from", (row) => row.site, true]);
  table(byId("slowest"), columns, calls).forEach((row, i) => (row.onclick = () => showOnTimeline(calls[i].rank, calls[i].begin, calls[i].end)));
}

function showBandwidths() {
  byId("bandwidth-section").hidden = !tables.bandwidths.length;
  const method = tables.knows_groups
    ? "It is counted as in nccl-tests, from the moment at which the last rank has started the call."
    : "The groups' sizes are unknown, so this is only bytes over time, and the time includes waiting for late ranks.";
  add(byId("bandwidth"), "p", method, "quiet");
  const columns = [
    ["operation", (row) => row.operation, true],
    ["size", (row) => `to ${size(row.most_bytes)}`],
    ["calls", (row) => row.calls],
    ["median", (row) => rate(row.median)],
    ["best", (row) => rate(row.best)],
  ];
  table(byId("bandwidth"), columns, tables.bandwidths);
}

function showTotals() {
  const numbers = [
    ["calls", (row) => row.calls.toLocaleString("en")],
    ["bytes", (row) => size(row.bytes)],
  ];
  if (summary.exposed_seconds + summary.hidden_seconds > 0) {
    add(byId("totals"), "p", "Over all ranks and the whole trace. Where calls overlap, each moment counts once.", "quiet");
    numbers.push(["exposed", (row) => seconds(row.exposed_seconds)], ["hidden", (row) => seconds(row.hidden_seconds)]);
  } else if (summary.timed) {
    numbers.push(["time", (row) => seconds(row.seconds)]);
  }
  const parent = add(byId("totals"), "div", "", "side-by-side");
  const kinds = [
    ["operation", summary.by_operation, (row) => row.operation],
    ["size", summary.by_size, (row) => `to ${size(row.most_bytes)}`],
    ["group", summary.by_group.toSorted((a, b) => a.title.localeCompare(b.title, "en", { numeric: true })), (row) => row.title],
  ];
  for (const [name, rows, nameOf] of kinds) {
    const keys = ["calls", "bytes", "seconds", "exposed_seconds", "hidden_seconds"];
    const footer = Object.fromEntries(keys.map((key) => [key, total(rows.map((row) => row[key]))]));
    table(parent, [[name, (row) => (row === footer ? "all" : nameOf(row)), true], ...numbers], rows, footer);
  }
}

function showTraffic() {
  const MOST_IN_TABLE = 12;
  byId("traffic-section").hidden = !tables.traffic.length;
  if (!tables.traffic.length) return;
  const ranks = summary.by_rank.map((row) => row.rank);
  const sent = new Map(tables.traffic.map(([from, to, bytes]) => [`${from} ${to}`, bytes]));
  const bytesOf = (from, to) => sent.get(`${from} ${to}`) ?? 0;
  const most = largest([...sent.values()]);
  const shade = (bytes, strongest) => `rgb(0 114 178 / ${bytes ? strongest * (0.1 + (0.9 * bytes) / most) : 0})`;
  if (ranks.length <= MOST_IN_TABLE) {
    const columns = [["from \\ to", (from) => `rank ${from}`], ...ranks.map((to) => [to, (from) => (bytesOf(from, to) ? size(bytesOf(from, to)) : "–")])];
    table(byId("traffic"), columns, ranks).forEach((row, i) => {
      ranks.forEach((to, j) => (row.cells[j + 1].style.background = shade(bytesOf(ranks[i], to), 0.4)));
    });
    return;
  }
  const MARGIN = 34;
  const cell = Math.max(2, Math.floor(520 / ranks.length));
  const canvas = add(byId("traffic"), "canvas");
  const caption = add(byId("traffic"), "p", `The darkest cell is ${size(most)}. Point at a cell for its bytes.`, "quiet");
  const pen = penFor(canvas, MARGIN + cell * ranks.length + 20, 18 + cell * ranks.length);
  const every = 2 ** Math.ceil(Math.log2(Math.max(30 / cell, 1)));
  ranks.forEach((from, i) => {
    ranks.forEach((to, j) => Object.assign(pen, { fillStyle: shade(bytesOf(from, to), 1) }).fillRect(MARGIN + j * cell, 18 + i * cell, cell, cell));
    if (i % every > 0) return;
    Object.assign(pen, { fillStyle: QUIET }).fillText(from, 0, 24 + i * cell);
    pen.fillText(from, MARGIN + i * cell, 8);
  });
  canvas.onpointermove = (event) => {
    const [from, to] = [event.offsetY - 18, event.offsetX - MARGIN].map((offset) => ranks[Math.floor(offset / cell)]);
    if (from !== undefined && to !== undefined) caption.textContent = `Rank ${from} gives ${size(bytesOf(from, to))} to rank ${to}.`;
  };
}

showWaited();
showSlowest();
showBandwidths();
showTotals();
showTraffic();
