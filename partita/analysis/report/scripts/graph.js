// Marks the chosen subgraph in the graph, and lists its nodes beside it.

function startGraph(showInTable) {
  const MOST_NODES = 100, SMALLEST_SCALE = 0.75;
  const canvas = byId("canvas");

  // A wide graph shrinks to fit, for as long as its text can be read. Then it scrolls.
  const picture = canvas.querySelector("svg");
  if (picture) Object.assign(picture.style, { maxWidth: "100%", minWidth: `${SMALLEST_SCALE * picture.getAttribute("width")}px` });

  // A long list stays folded, so that the nodes below it are in view.
  function folded(items, most, noun) {
    if (items.length <= most) return items;
    const list = html("details", {}, html("summary", {}, counted(items.length, noun)));
    for (const item of items) list.append(item);
    return [list];
  }

  const tensors = (names) => folded(names.map((name) => html("p", {}, html("bdi", {}, name))), 2, "tensor");

  function links(numbers) {
    const follow = (number) => () => {
      choose(number);
      byId("detail").focus({ preventScroll: true });
    };
    return folded(numbers.toSorted((a, b) => a - b).map((number) => linkButton(follow(number), `${number}`)), 12, "subgraph");
  }

  function facts(each) {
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

  function nodeItem(node) {
    const reasons = node.reasons.map((reason) => html("p", {}, reason));
    return html("li", {}, html("bdi", {}, node.name), html("span", { class: "muted" }, node.op), ...reasons);
  }

  function mark(box) {
    canvas.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
    canvas.setAttribute("aria-activedescendant", box?.id ?? "");
    if (!box) return;
    box.setAttribute("aria-selected", true);
    // Not scrollIntoView, which would move the page too.
    const [inner, outer] = [box.getBoundingClientRect(), canvas.getBoundingClientRect()];
    if (inner.top < outer.top || inner.bottom > outer.bottom) canvas.scrollTop += (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
    if (inner.left < outer.left || inner.right > outer.right) canvas.scrollLeft += (inner.left + inner.right - outer.left - outer.right) / 2;
  }

  choiceListeners.push(() => {
    const each = chosen;
    const search = () => showInTable(`Subgraph ${each.number}`, each.nodes);
    byId("detail").replaceChildren(
      html("h3", {}, swatch(each.colour), `Subgraph ${each.number} on `, html("bdi", {}, each.name)),
      facts(each),
      html("ul", {}, ...each.nodes.slice(0, MOST_NODES).map(nodeItem)),
      each.nodes.length ? linkButton(search, `Show ${each.nodes.length > MOST_NODES ? "all " : ""}its nodes in the table`) : "",
    );
    byId("detail").scrollTop = 0;
    mark(byId(`box-${each.number}`));
  });
  canvas.addEventListener("click", (event) => {
    const box = event.target.closest(".box");
    if (box) choose(Number(box.id.replace("box-", "")));
  });
  onKeys(canvas, stepKeys("ArrowUp", "ArrowDown"));
}
