
function showVerdict() {
  byId("title").textContent = document.title = title;
  const { exposed_seconds: exposed, hidden_seconds: hidden } = summary;
  const overlap = exposed + hidden > 0 ? `. Over all ranks, ${seconds(exposed)} are exposed (the program waited) and ${seconds(hidden)} hidden (it worked meanwhile)` : "";
  byId("headline").textContent = `${headline}${overlap}.`;
  Object.assign(byId("verdict"), { textContent: diagnosis.verdict, className: diagnosis.outcome });
  diagnosis.findings.forEach((finding) => add(byId("findings"), "p", finding.text, "finding"));
  summary.notes.forEach((note) => add(byId("notes"), "p", note, "quiet"));
  byId("notes-section").hidden = !summary.notes.length;
}

// The cause is at the top, and each level below waits for one above it.
function showWaits() {
  byId("waits-section").hidden = !diagnosis.waits.length;
  byId("arrows-hint").hidden = !diagnosis.waits.some((node) => node.awaits.length);
  const addShape = (parent, tag) => parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  const arrows = addShape(byId("waits"), "svg");
  const distances = [...new Set(diagnosis.waits.map((node) => node.distance))].sort((a, b) => a - b);
  const levels = new Map(distances.map((distance) => [distance, add(byId("waits"), "div", "", "level")]));
  const boxes = diagnosis.waits.map((node) => {
    const box = add(levels.get(node.distance), "div", "", node.suspect ? "node suspect" : "node");
    add(box, "b", node.ranks);
    add(box, "div", node.call || "no unfinished call is known");
    if (node.site) add(box, "div", node.site, "quiet");
    return box;
  });

  function drawArrow(from, to) {
    const middle = (box) => box.offsetLeft + box.offsetWidth / 2;
    const isUpward = to.offsetTop < from.offsetTop;
    // An arrow that closes a cycle leaves to the side, so that it does not cover the one coming back.
    const shift = isUpward ? 0 : 24;
    const [x1, x2] = [middle(from) + shift, middle(to) + shift];
    const y1 = from.offsetTop + (isUpward ? 0 : from.offsetHeight);
    const comesFromBelow = to.offsetTop <= from.offsetTop;
    const y2 = to.offsetTop + (comesFromBelow ? to.offsetHeight : 0);
    const [leave, back] = [isUpward ? -18 : 18, comesFromBelow ? 1 : -1];
    const head = `M${x2 - 4} ${y2 + 7 * back}L${x2} ${y2}L${x2 + 4} ${y2 + 7 * back}`;
    addShape(arrows, "path").setAttribute("d", `M${x1} ${y1}C${x1} ${y1 + leave} ${x2} ${y2 + 24 * back} ${x2} ${y2}${head}`);
  }

  function drawArrows() {
    arrows.replaceChildren();
    diagnosis.waits.forEach((node, i) => node.awaits.forEach((j) => drawArrow(boxes[i], boxes[j])));
  }
  addEventListener("resize", drawArrows);
  drawArrows();
}

showVerdict();
showWaits();
