// The timeline, which has a lane for each instance and a bar for each subgraph. To stay quick with thousands of
// subgraphs, it draws only what is in view, and at most one bar for each pixel of a lane.

function startTimeline() {
  const chart = byId("chart"), track = byId("track");
  const [LANE, BAR_TOP, BAR, GAP] = chart.matches(".crowded") ? [20, 2, 13, 1] : [46, 9, 24, 3];
  const AXIS = 22, TICK_SPACING = 110, PRINTED_WIDTH = 560;
  // More lines show more of what a subgraph waits for, and hide the bars.
  const MAX_DEPENDENCY_LINES = 60;
  // More zoom separates shorter subgraphs, but browsers limit the width of an element.
  const MAX_ZOOM = 4096;
  const PHASES = ["launch", "transfer", "nodes", "transfer"];
  const tops = new Map([...byId("lanes").children].map((lane, row) => [Number(lane.dataset.instance), AXIS + row * LANE]));
  const height = AXIS + tops.size * LANE;
  const total = data.latency || 1;
  const barTop = (each) => tops.get(each.instance) + BAR_TOP;
  const pixelsPerMs = () => (printing ? PRINTED_WIDTH - 2 : (track.clientWidth - 2) * zoom) / total;
  let zoom = 1, printing = false, drawn;

  // The grid goes under the bars. Its labels go over them, and stay at the top when many lanes scroll.
  function axis(x, width, left, top) {
    const [perMs, unitName] = total < 0.001 ? [1e6, "ns"] : [1, "ms"];
    const rough = TICK_SPACING / pixelsPerMs();
    const unit = 10 ** Math.floor(Math.log10(rough));
    const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.7);
    const grid = [];
    const labels = top ? [svg("rect", { class: "axis", y: top - 1, width, height: AXIS })] : [];
    for (let tick = Math.floor(left / pixelsPerMs() / step); x(tick * step) < width; tick++) {
      const at = Math.round(x(tick * step)) - 0.5;
      grid.push(svg("path", { class: "grid", d: `M${at},6V${height}` }));
      if (at < width - 56) labels.push(svg("text", { x: at + 4, y: top + 15 }, `${Number((tick * step * perMs).toPrecision(10))} ${unitName}`));
    }
    return [grid, labels];
  }

  function bar(each, x) {
    const group = svg("g", { "data-subgraph": each.number, fill: each.colour }, svg("title", {}, ...summary(each, `\u2068${each.name}\u2069`)));
    const rect = (kind, from, width, y, tall) => group.append(svg("rect", { class: kind, x: from, width, y, height: tall }));
    const exact = each.ms * pixelsPerMs(), width = Math.max(exact, 1);
    // A bar that is widened to be seen is also paler, so that a lane looks as busy as it is.
    if (exact < 1) group.setAttribute("opacity", Math.max(exact, 0.3));
    rect("", x(each.start), width, barTop(each), BAR);
    let at = each.start;
    each.phases.forEach((ms, phase) => {
      if (ms * pixelsPerMs() >= 0.5) rect(PHASES[phase], x(at), ms * pixelsPerMs(), barTop(each), BAR);
      at += ms;
    });
    // A hairline parts neighbours that have no launch between them.
    if (width > 12) rect("lane", x(each.end) - 1, 1, barTop(each), BAR);
    if (each.critical) rect("critical-path", x(each.start), width, barTop(each) + BAR + GAP, 3);
    return group;
  }

  // Draws a line to the start of a subgraph from the end of each one on another instance that it reads from.
  function dependencyLines(each, x) {
    const sources = each.sources.map((number) => subgraphs[number]).filter((source) => source.instance !== each.instance);
    return sources.slice(-MAX_DEPENDENCY_LINES).map((source) => {
      const [from, to] = [barTop(source) + BAR / 2, barTop(each) + (barTop(source) < barTop(each) ? 0 : BAR)];
      return svg("path", { class: "wait", d: `M${x(source.end)},${from}H${x(each.start)}V${to}` });
    });
  }

  function draw() {
    const [width, left, top] = printing ? [PRINTED_WIDTH, 0, 0] : [track.clientWidth, track.scrollLeft, chart.scrollTop];
    const scale = pixelsPerMs();
    // Scroll and resize events come a frame late. To redraw the same view would take a bar away in the midst of a click.
    const view = [width, scale, left, top, chosen.number].join();
    if (width <= 2 || view === drawn) return;
    drawn = view;
    const x = (ms) => 1 + ms * scale - left;
    const lastPixel = new Map();
    const shown = subgraphs.filter((each) => {
      const pixel = Math.round(x(each.end));
      if (pixel < 0 || x(each.start) > width || lastPixel.get(each.instance) === pixel) return false;
      return lastPixel.set(each.instance, pixel);
    });
    const frame = { x: x(chosen.start), y: barTop(chosen) - 1, width: Math.max(chosen.ms * scale, 2), height: BAR + 2 };
    const [grid, labels] = axis(x, width, left, top);
    fillElement(byId("bars"), { width, height, viewBox: `0 0 ${width} ${height}` }).replaceChildren(
      ...grid,
      ...[...tops.values()].map((top) => svg("rect", { class: "lane", y: top + BAR_TOP, width, height: BAR })),
      ...(shown.length <= MAX_DEPENDENCY_LINES / 4 ? shown : [chosen]).flatMap((each) => dependencyLines(each, x)),
      ...shown.map((each) => bar(each, x)),
      svg("rect", { class: "chosen", ...frame }),
      ...labels,
    );
  }

  function summary(each, name) {
    const times = `${duration(each.ms)}, from ${duration(each.start)}`;
    return [`Subgraph ${each.number} on `, name, `: ${counted(each.count, "node")}, ${times}`];
  }

  function inView(ms) {
    const at = ms * pixelsPerMs() - track.scrollLeft;
    return at >= 0 && at <= track.clientWidth;
  }

  // Zooms around the pixel `anchor`. The default is the chosen subgraph if it is in view, and otherwise the middle.
  function zoomBy(factor, anchor) {
    anchor ??= inView(chosen.start) ? chosen.start * pixelsPerMs() - track.scrollLeft : track.clientWidth / 2;
    const ms = (track.scrollLeft + anchor) / pixelsPerMs();
    zoom = Math.max(1, Math.min(zoom * factor, MAX_ZOOM));
    byId("extent").style.width = `${zoom * 100}%`;
    track.scrollLeft = ms * pixelsPerMs() - anchor;
    draw();
  }

  choiceListeners.push(() => {
    if (!inView(chosen.start) && !inView(chosen.end)) track.scrollLeft = chosen.start * pixelsPerMs() - track.clientWidth / 4;
    const top = tops.get(chosen.instance);
    chart.scrollTop = Math.min(top - AXIS, Math.max(chart.scrollTop, top + LANE - chart.clientHeight));
    byId("chosen-summary").replaceChildren(...summary(chosen, bdi(chosen.name)));
    draw();
  });
  for (const scroller of [track, chart]) scroller.addEventListener("scroll", draw);
  track.addEventListener("click", (event) => {
    const number = event.target.closest("[data-subgraph]")?.dataset.subgraph;
    if (number) choose(Number(number));
  });
  track.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoomBy(2 ** Math.max(-1, Math.min(-event.deltaY / 100, 1)), event.clientX - track.getBoundingClientRect().left);
  }, { passive: false });
  onKeys(track, { ...stepKeys("ArrowLeft", "ArrowRight"), "+": () => zoomBy(2), "=": () => zoomBy(2), "-": () => zoomBy(0.5) });
  byId("zoom-in").addEventListener("click", () => zoomBy(2));
  byId("zoom-out").addEventListener("click", () => zoomBy(0.5));
  byId("zoom-fit").addEventListener("click", () => zoomBy(1 / zoom));
  for (const type of ["beforeprint", "afterprint"]) {
    addEventListener(type, () => {
      printing = type === "beforeprint";
      draw();
    });
  }
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(track);
}
