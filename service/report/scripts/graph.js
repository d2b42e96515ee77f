// Marks the chosen subgraph in the graph, and lists its nodes beside it.

function startGraph(showInTable) {
  const MOST_NODES = 100, MOST_LISTED = 12;
  const canvas = byId("canvas");

  function some(items, separator) {
    const shown = items.slice(0, MOST_LISTED).flatMap((item, index) => (index ? [separator, item] : [item]));
    return items.length > MOST_LISTED ? [...shown, ` and ${items.length - MOST_LISTED} more`] : shown;
  }

  function links(numbers) {
    const follow = (number) => () => {
      choose(number);
      byId("detail").focus({ preventScroll: true });
    };
    return some(numbers.toSorted((a, b) => a - b).map((number) => linkButton(follow(number), `${number}`)), " ");
  }

  function facts(each) {
    const [launch, movesIn, work, movesOut] = each.phases;
    const parts = Object.entries({ nodes: work, transfers: movesIn + movesOut, launch }).filter(([, ms]) => ms);
    const rows = {
      Time: [parts.map(([name, ms]) => `${name} ${duration(ms)}`).join(", ") || duration(0)],
      Starts: [`at ${duration(each.start)}${each.critical ? ", on the critical path" : ""}`],
      File: each.file ? [each.file] : [],
      After: links(each.sources),
      Before: links(each.targets),
      Inputs: some(each.inputs.map((name) => html("bdi", {}, name)), ", "),
      Outputs: some(each.outputs.map((name) => html("bdi", {}, name)), ", "),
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
      linkButton(search, `Show ${each.nodes.length > MOST_NODES ? "all" : "its"} ${counted(each.nodes.length, "node")} in the table`),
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
