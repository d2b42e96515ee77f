// Highlights the chosen subgraph in the graph, and lists its nodes beside it.

function startGraph(showInTable) {
  // A longer list of nodes is slower to draw at each key press.
  const MAX_NODES = 100;
  // A smaller scale shows more of a wide graph, in text that is harder to read.
  const SMALLEST_SCALE = 0.75;
  const canvas = byId("canvas");

  // A wide graph shrinks for as long as its text can be read, and then scrolls, unless it is told to fit.
  function startFitting(picture, button) {
    const least = SMALLEST_SCALE * picture.getAttribute("width");
    const fit = (fits) => {
      button.ariaPressed = fits;
      picture.style.minWidth = fits ? "" : `${least}px`;
      highlight(byId(`box-${chosen.number}`));
    };
    button.addEventListener("click", () => fit(button.ariaPressed === "false"));
    new ResizeObserver(() => (button.hidden = least <= canvas.clientWidth)).observe(canvas);
    addEventListener("afterprint", () => highlight(byId(`box-${chosen.number}`)));
    // On a phone, most of the graph would be out of view.
    const phone = matchMedia("screen and (max-width: 720px)");
    phone.addEventListener("change", () => fit(phone.matches));
    fit(phone.matches);
  }

  // A long list stays folded, so that the nodes below it are in view.
  function collapsible(items, most, noun) {
    if (items.length <= most) return items;
    const list = html("details", {}, html("summary", {}, counted(items.length, noun)));
    for (const item of items) list.append(item);
    return [list];
  }

  const tensors = (names) => collapsible(names.map((name) => html("p", {}, bdi(name))), 2, "tensor");

  function links(numbers) {
    const follow = (number) => () => {
      choose(number);
      byId("detail").focus({ preventScroll: true });
    };
    return collapsible(numbers.toSorted((a, b) => a - b).map((number) => linkButton(follow(number), `${number}`)), 12, "subgraph");
  }

  function detailList(each) {
    const [launch, movesIn, work, movesOut] = each.phases;
    const parts = Object.entries({ nodes: work, transfers: movesIn + movesOut, launch }).filter(([, ms]) => ms);
    const rows = {
      Time: [parts.map(([name, ms]) => `${name} ${duration(ms)}`).join(", ") || duration(0)],
      Starts: [`at ${duration(each.start)}${each.critical ? ", on the critical path" : ""}`],
      File: each.file ? [each.file] : [],
      "Reads from": links(each.sources),
      Feeds: links(each.targets),
      Inputs: tensors(each.inputs),
      Outputs: tensors(each.outputs),
    };
    const given = Object.entries(rows).filter(([, value]) => value.length);
    return html("dl", { class: "facts" }, ...given.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, ...value)]));
  }

  function nodeItem(node, isMarked) {
    const reasons = node.reasons.map((reason) => html("p", {}, reason));
    const marks = isMarked ? { id: "marked", "aria-current": true, tabindex: -1 } : {};
    return html("li", marks, html("span", {}, bdi(node.name)), html("span", { class: "muted" }, bdi(node.op)), ...reasons);
  }

  // Lists a subgraph's nodes. If there are too many, it lists those around the marked one.
  function nodeList(all, marked) {
    const first = Math.max(0, Math.min(all.indexOf(marked) - MAX_NODES / 2, all.length - MAX_NODES));
    const shown = all.slice(first, first + MAX_NODES);
    const range = `Nodes ${integers.format(first + 1)} to ${integers.format(first + shown.length)} of ${integers.format(all.length)}`;
    return [
      shown.length < all.length ? html("p", { class: "muted" }, range) : "",
      html("ul", {}, ...shown.map((node) => nodeItem(node, node === marked))),
    ];
  }

  function highlight(box) {
    canvas.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
    canvas.setAttribute("aria-activedescendant", box?.id ?? "");
    if (!box) return;
    box.setAttribute("aria-selected", true);
    // scrollIntoView would move the page too.
    const [inner, outer] = [box.getBoundingClientRect(), canvas.getBoundingClientRect()];
    if (inner.top < outer.top || inner.bottom > outer.bottom) canvas.scrollTop += (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
    if (inner.left < outer.left || inner.right > outer.right) canvas.scrollLeft += (inner.left + inner.right - outer.left - outer.right) / 2;
  }

  choiceListeners.push((marked) => {
    const each = chosen;
    const search = () => showInTable(`Subgraph ${each.number}`, each.nodes);
    byId("detail").replaceChildren(
      html("h3", {}, swatch(each.colour), `Subgraph ${each.number} on `, bdi(each.name)),
      detailList(each),
      ...nodeList(each.nodes, marked),
      each.nodes.length ? linkButton(search, `Show ${each.nodes.length > MAX_NODES ? "all " : ""}its nodes in the table`) : "",
    );
    byId("detail").scrollTop = marked ? byId("marked").offsetTop - byId("detail").clientHeight / 2 : 0;
    highlight(byId(`box-${each.number}`));
  });
  canvas.addEventListener("click", (event) => {
    const box = event.target.closest(".box");
    if (box) choose(Number(box.id.replace("box-", "")));
  });
  onKeys(canvas, stepKeys("ArrowUp", "ArrowDown"));
  if (byId("picture")) startFitting(byId("picture"), byId("fit-graph"));
}
