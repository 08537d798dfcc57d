
// A label such as "2F7" is stage, kind and microbatch. As in a drawn schedule, a rank's stages are
// light and dark in turn.
function actionsOf(rank) {
  const actions = rank.actions.map(([begin, end, text]) => {
    const label = timeline.texts[text];
    const [, stage = "", letter] = label.match(/^(\d*)([FIWB])\d+$/) ?? [];
    return { begin, end, label, stage: Number(stage), kind: timeline.kinds.find((kind) => kind.meaning[0] === letter) };
  });
  const stages = [...new Set(actions.map((action) => action.stage))].sort((a, b) => a - b);
  return actions.map((action) => ({ ...action, colour: action.kind?.shades[stages.indexOf(action.stage) % 2] ?? COMPUTING }));
}

const lanes = timeline.ranks.map((rank) => {
  const bars = rank.bars.map(([row, begin, end, _waited, number, ...texts]) => {
    const [operation, call, label, state, site] = texts.map((index) => timeline.texts[index]);
    const neverEnds = ["queued", "unfinished"].includes(state) && end === timeline.end;
    return { row, begin, end, number, operation, call, label, state, site, neverEnds };
  });
  const rows = rank.rows.map((name, row) => ({ name, bars: bars.filter((bar) => bar.row === row) }));
  return {
    ...rank,
    bars,
    rows: rows.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true })),
    exposed: rank.exposed.map(([begin, end, text]) => ({ begin, end, operation: timeline.texts[text] })),
    work: rank.actions.length ? actionsOf(rank) : rank.computing.map(([begin, end]) => ({ begin, end, colour: COMPUTING })),
    isOpen: false,
  };
});

// The stretches of time that the buttons show, by name. The page opens on the first.
function findViews() {
  const bars = lanes.flatMap((lane) => lane.bars);
  const drawn = [...bars, ...lanes.flatMap((lane) => lane.work)];
  const first = drawn.length ? -largest(drawn.map((each) => -each.begin), -Infinity) : 0;
  const last = largest(drawn.map((each) => each.end), first + 1);
  const stuck = diagnosis.waits.length ? bars.filter((bar) => bar.state !== "done") : [];
  // A call that never ended lasts beyond the trace, so some room is left after it.
  const views = { "Whole trace": [first, last + (stuck.length ? 0.1 * (last - first) : 0)] };
  const steady = timeline.steps.slice(timeline.first_steady).filter(([, end]) => end > first);
  const shown = steady.slice(lanes.some((lane) => lane.actions.length) ? -1 : -4);
  if (shown.length) views["Steady steps"] = [Math.max(shown[0][0], first), shown.at(-1)[1]];
  if (stuck.length && shown.length) {
    const [begin, end] = [Math.max(shown.at(-1)[0], first), largest(stuck.map((bar) => bar.begin))];
    const name = stuck.every((bar) => bar.state === "failed") ? "The failure" : "The hang";
    if (end > begin) views[name] = [begin, end + 0.3 * (end - begin)];
  }
  return Object.fromEntries(Object.entries(views).reverse());
}

// The multiples of 1, 2 or 5 times a power of ten between two times, at most `most` of them.
function roundTicks(from, to, most) {
  const least = Math.max((to - from) / most, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const unit = powerOf(Math.max(Math.abs(from), Math.abs(to)), 1000, TIME_UNITS);
  const digits = Math.max(0, 3 * unit - Math.floor(Math.log10(step) + 1e-9));
  const ticks = [];
  for (let i = Math.ceil(from / step); i * step <= to && ticks.length <= most; i++) {
    const text = timeline.timed ? `${((i * step) / 1000 ** unit).toFixed(digits)} ${TIME_UNITS[unit]}` : `${i * step}`;
    ticks.push({ at: i * step, text });
  }
  return ticks;
}

function showLegend() {
  const entry = (text, colour) => (add(byId("legend"), "span", text).style.borderColor = colour);
  const work = lanes.flatMap((lane) => lane.work);
  timeline.kinds.filter((kind) => work.some((each) => each.kind === kind)).forEach((kind) => entry(kind.meaning, kind.shades[0]));
  if (work.some((each) => !each.kind)) entry("computation", COMPUTING);
  summary.by_operation.forEach(({ operation }) => entry(operation, COLOURS[operation]));
  const hint = (applies, text) => applies && byId("hint").append(` ${text}`);
  hint(lanes.some((lane) => lane.exposed.length), "A call is solid where it is exposed, and pale where it is hidden.");
  hint(lanes.some((lane) => lane.actions.length), "An action is stage, kind and microbatch, and a gap between actions is a bubble.");
  hint(lanes.some((lane) => lane.bars.some((bar) => bar.state !== "done")), "A red outline marks a call that failed or never ended.");
  hint(timeline.steps.length && timeline.inferred, "The steps are inferred from the calls that repeat.");
  hint(lanes.some((lane) => lane.bars.length < lane.calls), "Only the last calls are drawn.");
  hint(timeline.left_out, `${timeline.left_out} ranks have no lane.`);
  hint(!timeline.timed, "This trace has no times, so the axis gives only the order.");
}

// Returns a function that shows a stretch of time on a rank's lane.
function showTimeline() {
  const [ROW, AXIS] = [16, timeline.steps.length ? 38 : 20];
  const hasWork = lanes.some((lane) => lane.work.length);
  const pitch = Math.max(3, Math.min(hasWork ? 40 : 24, Math.floor(640 / lanes.length)));
  const canvas = byId("timeline");
  const views = findViews();
  const whole = views["Whole trace"];
  let [from, to] = whole;
  let [left, width] = [0, 0];
  let strips = []; // What lies at each height, for the pointer.
  const xOf = (ns) => left + ((ns - from) / (to - from)) * (width - left);
  const timeAt = (x) => from + ((x - left) / (width - left)) * (to - from);
  const isInView = (each) => each.end >= from && each.begin <= to;
  const endOf = (bar) => (bar.neverEnds ? whole[1] : bar.end);

  // Returns the left edge and the length.
  function fill(pen, begin, end, y, height, colour, alpha = 1) {
    const x = Math.max(xOf(begin), left);
    const length = Math.max(Math.min(xOf(end), width) - x, 1);
    Object.assign(pen, { fillStyle: colour, globalAlpha: alpha }).fillRect(x, y, length, height);
    pen.globalAlpha = 1;
    return [x, length];
  }

  function drawWork(pen, lane, y, height) {
    for (const each of lane.work.filter(isInView)) {
      const [x, length] = fill(pen, each.begin, each.end, y, height, each.colour);
      if (!each.label || length < 4) continue;
      Object.assign(pen, { fillStyle: "#fff" }).fillRect(x, y, 1, height);
      // Where the whole label does not fit, the microbatch may.
      const text = [each.label, each.label.match(/\d*$/)[0]].find((option) => pen.measureText(option).width <= length - 2);
      if (height >= 11 && text) Object.assign(pen, { fillStyle: INK, textAlign: "center" }).fillText(text, x + length / 2, y + height / 2 + 1);
    }
  }

  // To stay legible, the main lane leaves things out. A pipeline's receives are nearly always
  // posted, so only their exposed time is drawn. Of the calls that never end, only the oldest is
  // drawn at its full length.
  function drawCalls(pen, lane, bars, y, height) {
    const isWholeLane = bars === lane.bars;
    const oldest = bars.find((bar) => bar.neverEnds);
    const outlines = [];
    for (const bar of bars) {
      const end = bar.neverEnds && bar !== oldest ? bar.begin : endOf(bar);
      if (!isInView({ begin: bar.begin, end }) || (isWholeLane && lane.actions.length && bar.state === "done")) continue;
      const isPale = end > bar.begin && (lane.tells_waits || bar.neverEnds);
      const [x, length] = fill(pen, bar.begin, end, y, height, COLOURS[bar.operation], isPale ? 0.3 : 1);
      if (height > 5 && (bar === oldest || bar.state === "failed")) outlines.push([x, y, length, height]);
    }
    let next = 0;
    for (const each of lane.exposed.filter(isInView).sort((a, b) => a.begin - b.begin)) {
      while (next < bars.length && bars[next].end <= each.begin) next++;
      const isInRow = bars[next]?.operation === each.operation && bars[next].begin <= each.begin;
      if (isWholeLane || isInRow) fill(pen, each.begin, each.end, y, height, COLOURS[each.operation]);
    }
    outlines.forEach((box) => Object.assign(pen, { strokeStyle: ALARM }).strokeRect(...box));
  }

  function drawAxis(ticks) {
    const pen = penFor(byId("axis"), width, AXIS);
    pen.fillStyle = QUIET;
    ticks.forEach(({ at, text }) => pen.fillText(text, xOf(at) + 3, AXIS - 9));
    timeline.steps.forEach(([begin, end], i) => {
      if (!isInView({ begin, end })) return;
      const [x, length] = fill(pen, begin, end, 0, 17, i % 2 ? "#dfe6ee" : "#eef2f6");
      const texts = [`step ${i + 1}: ${time(end - begin)}`, `${i + 1}`];
      const text = texts.find((each) => pen.measureText(each).width < length - 6);
      if (text) Object.assign(pen, { fillStyle: INK }).fillText(text, x + 4, 9);
    });
    canvas.dataset.ticks = ticks.map((tick) => tick.text).join(";");
  }

  // Where lanes are thin, only some have room for a name. Suspects and open lanes come first.
  function drawNames(pen, tops) {
    const taken = [];
    const comesFirst = (lane) => lane.isOpen || suspects.has(lane.rank);
    const every = 2 ** Math.ceil(Math.log2(Math.max(13 / pitch, 1)));
    for (const lane of [...lanes.filter(comesFirst), ...lanes.filter((each, i) => !comesFirst(each) && i % every === 0)]) {
      const y = Math.max(tops.get(lane) + pitch / 2, 6);
      if (taken.some((other) => Math.abs(other - y) < 12)) continue;
      taken.push(y);
      Object.assign(pen, { fillStyle: suspects.has(lane.rank) ? ALARM : INK, textAlign: "left" });
      pen.fillText(`${lane.isOpen ? "▾" : "▸"} rank ${lane.rank}`, 0, y);
    }
  }

  function draw() {
    width = Math.max(byId("chart").clientWidth, 480);
    left = lanes.some((lane) => lane.isOpen) ? 250 : 90;
    const height = total(lanes.map((lane) => pitch + (lane.isOpen ? lane.rows.length * ROW + 4 : 0))) + 6;
    const ticks = roundTicks(from, to, Math.floor((width - left) / 110));
    drawAxis(ticks);
    const pen = penFor(canvas, width, height);
    ticks.forEach(({ at }) => fill(pen, at, at, 0, height, RULE));
    const tops = new Map();
    strips = [];
    let y = 0;
    for (const lane of lanes) {
      tops.set(lane, y);
      const inner = pitch > 8 ? pitch - 4 : pitch;
      // A thin lane has its calls on top of its computation, and not below it.
      const upper = hasWork && pitch > 8 ? Math.round(0.6 * inner) : 0;
      if (suspects.has(lane.rank)) fill(pen, from, to, y, inner, "#f6d5d1");
      drawWork(pen, lane, y, upper || inner);
      drawCalls(pen, lane, lane.bars, y + upper, inner - upper);
      strips.push({ top: y, lane, things: lane.work }, { top: y + upper, lane, things: lane.bars });
      y += pitch;
      if (!lane.isOpen) continue;
      for (const row of lane.rows) {
        Object.assign(pen, { fillStyle: QUIET, textAlign: "left" }).fillText(row.name, 14, y + 4 + ROW / 2, left - 20);
        drawCalls(pen, lane, row.bars, y + 5, ROW - 3);
        strips.push({ top: y + 4, lane, things: row.bars });
        y += ROW;
      }
      y += 4;
    }
    drawNames(pen, tops);
    canvas.dataset.view = `${Math.round(from)} ${Math.round(to)}`;
  }

  function view(begin, end) {
    const span = Math.min(Math.max(end - begin, 10), whole[1] - whole[0]);
    from = Math.min(Math.max(begin, whole[0]), whole[1] - span);
    to = from + span;
    draw();
  }
  const zoom = (factor, at) => view(at - (at - from) * factor, at + (to - at) * factor);
  const pan = (span) => view(from + span, to + span);
  const stripAt = (event) => strips.findLast((strip) => strip.top <= event.offsetY);

  function describe({ lane, things }, x) {
    const near = things.filter((each) => xOf(each.begin) - 2 <= x && x <= xOf(endOf(each)) + 2);
    const shortest = near.reduce((a, b) => (b.end - b.begin < a.end - a.begin ? b : a), near[0]);
    if (!shortest) return `rank ${lane.rank}`;
    const { begin, end, number, call, label, state, site } = shortest;
    const what = call ? `${call}${number > 0 ? `, call ${number}` : ""}${label && `, for ${label}`}; ${state}` : (label ?? "computation");
    return `rank ${lane.rank}: ${what}, ${time(end - begin)}${site ? `; called from ${site}` : ""}`;
  }

  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(event.deltaY > 0 ? 1.3 : 1 / 1.3, timeAt(event.offsetX));
  };
  canvas.onkeydown = ({ key }) => {
    if (["+", "=", "-"].includes(key)) zoom(key === "-" ? 2 : 0.5, (from + to) / 2);
    if (["ArrowLeft", "ArrowRight"].includes(key)) pan((key === "ArrowLeft" ? -0.2 : 0.2) * (to - from));
  };
  canvas.ondblclick = (event) => event.offsetX >= left && view(...whole);
  canvas.onclick = (event) => {
    const strip = stripAt(event);
    if (!strip || event.offsetX >= left) return;
    strip.lane.isOpen = !strip.lane.isOpen;
    draw();
  };
  canvas.onpointermove = (event) => {
    if (event.buttons) pan(from - timeAt(left + event.movementX));
    else if (stripAt(event)) byId("detail").textContent = describe(stripAt(event), event.offsetX);
  };
  for (const [name, [begin, end]] of Object.entries(views)) add(byId("buttons"), "button", name).onclick = () => view(begin, end);
  add(byId("buttons"), "button", "Open or close all ranks").onclick = () => {
    const opens = !lanes.some((lane) => lane.isOpen);
    lanes.forEach((lane) => (lane.isOpen = opens));
    draw();
  };
  addEventListener("resize", draw);
  view(...Object.values(views)[0]);
  draw(); // The first drawing may have brought a scroll bar, which takes some of the width.

  return (rank, begin, end) => {
    lanes.forEach((lane) => (lane.isOpen = lane.rank === rank));
    view(2 * begin - end, 2 * end - begin);
    byId("buttons").scrollIntoView();
  };
}

showLegend();
const showOnTimeline = showTimeline();
