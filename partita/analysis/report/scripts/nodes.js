// The table of nodes: searched in memory, and drawn a page at a time.

/** Returns a function, of a label and a list of nodes, that limits the table to those nodes. */
function startNodeTable() {
  const PAGE = 25;
  // Printing more rows would hang the browser for longer.
  const MAX_PRINTED = 10000;
  const running = subgraphs.flatMap((each) => each.nodes).concat(nodes.filter((node) => !node.subgraph));
  // Joiners and direction marks can't be seen, so nobody has to type them.
  const normalized = (text) => text.normalize().toLowerCase().replace(/\p{Cf}/gu, "");
  const namesOf = (instance) => (instance ? [normalized(instance.name), normalized(instance.device)] : []);
  const devices = new Set(data.instances.flatMap(namesOf));
  let subset = null, found = [], first = 0;

  const keysOf = (node) => (node.keys ??= {
    name: normalized(node.name),
    op: normalized(node.op),
    why: normalized([...node.reasons, ...node.remarks].join("\n")),
    devices: namesOf(node.subgraph),
  });

  // Reasons name the devices that a node is not on, so a device's name isn't looked for in them.
  function matches(keys, word) {
    return keys.name.includes(word) || keys.op.includes(word) || (devices.has(word) ? keys.devices : keys.why).includes(word);
  }

  function search() {
    const typed = byId("search").value.trim(), phrase = normalized(typed), where = byId("where").value.split(",");
    const words = devices.has(phrase) ? [phrase] : phrase.split(/\s+/).filter(Boolean);
    const byTime = byId("order").value;
    found = running.filter((node) =>
      (!subset || subset.has(node))
      && (!where[0] || where.includes(`${node.subgraph?.instance ?? -1}`))
      && words.every((word) => matches(keysOf(node), word)));
    if (byTime) found.sort((a, b) => b.ms - a.ms);
    // The best matches come first: the exact name, then a name or an operator, and last a reason.
    const matchLevels = [
      (node) => node.name === typed,
      (node) => node.keys.name === phrase,
      (node) => byTime || words.every((word) => node.keys.name.includes(word) || node.keys.op.includes(word)),
      () => true,
    ];
    const ranks = new Map(words.length ? found.map((node) => [node, matchLevels.findIndex((test) => test(node))]) : []);
    if (ranks.size) found.sort((a, b) => ranks.get(a) - ranks.get(b));
    showPage(0);
  }

  function row(node) {
    const { name, op, subgraph, ms, reasons, remarks } = node;
    const open = () => {
      choose(subgraph.number, node);
      goTo("subgraphs", "marked");
      byId("marked").scrollIntoView({ block: "nearest" });
    };
    const place = subgraph && linkButton(open, swatch(subgraph.colour), `${subgraph.number} · `, bdi(subgraph.name));
    return html("tr", {},
      html("td", { class: "wide" }, bdi(name)),
      html("td", {}, ...(op ? [bdi(op)] : [])),
      html("td", {}, place ?? html("span", { class: "muted" }, "not run")),
      html("td", { class: "figure" }, ms === null ? "" : duration(ms)),
      html("td", { class: "wide" }, ...reasons.map((text) => html("p", {}, text)), ...remarks.map((text) => html("p", { class: "muted" }, text))));
  }

  function showRows(from, most) {
    const page = found.slice(from, from + most);
    const range = found.length > most ? `${integers.format(from + 1)} to ${integers.format(from + page.length)} of ` : "";
    byId("rows").replaceChildren(...page.map(row));
    byId("count").textContent = found.length ? range + counted(found.length, "node") : "No node matches.";
  }

  function showPage(from) {
    if (from < 0 || (from && from >= found.length)) return;
    first = from;
    showRows(first, PAGE);
    byId("previous").ariaDisabled = first === 0;
    byId("next").ariaDisabled = first + PAGE >= found.length;
    byId("previous").hidden = byId("next").hidden = found.length <= PAGE;
  }

  function showSubset(label, members) {
    subset = members && new Set(members);
    byId("subset").hidden = !members;
    byId("subset").replaceChildren(html("span", {}, label));
    byId("search").value = byId("where").value = "";
    search();
    goTo("nodes", "search");
  }

  for (const id of ["search", "where", "order"]) byId(id).addEventListener("input", search);
  byId("previous").addEventListener("click", () => showPage(first - PAGE));
  byId("next").addEventListener("click", () => showPage(first + PAGE));
  byId("subset").addEventListener("click", () => showSubset("", null));
  for (const button of document.querySelectorAll("[data-group]")) {
    const { label, group } = button.dataset;
    button.addEventListener("click", () => showSubset(label, data.groups[group].map((number) => nodes[number])));
  }
  addEventListener("beforeprint", () => {
    showRows(0, MAX_PRINTED);
    if (found.length < nodes.length) byId("count").append(` (filtered, of ${integers.format(nodes.length)})`);
  });
  addEventListener("afterprint", () => showPage(first));
  search();
  return showSubset;
}
