// The table of nodes: searched in memory, and drawn a page at a time.

/** Gives the function that narrows the table to some nodes. */
function startNodeTable() {
  const PAGE = 25;
  const running = subgraphs.flatMap((each) => each.nodes).concat(nodes.filter((node) => !node.subgraph));
  let subset = null, found = [], first = 0;

  function searchText(node) {
    return (node.searchText ??= [node.name, node.op, ...node.reasons, ...node.remarks].join("\n").normalize().toLowerCase());
  }

  function find() {
    const words = byId("search").value.normalize().toLowerCase().split(/\s+/).filter(Boolean);
    const where = byId("where").value;
    found = running.filter((node) =>
      (!subset || subset.has(node))
      && (!where || Number(where) === (node.subgraph?.instance ?? -1))
      && words.every((word) => searchText(node).includes(word)));
    if (byId("order").value) found.sort((a, b) => b.ms - a.ms);
    showPage(0);
  }

  function row({ name, op, subgraph, ms, reasons, remarks }) {
    const open = () => {
      choose(subgraph.number);
      goTo("subgraphs", "canvas");
    };
    const place = subgraph && linkButton(open, swatch(subgraph.colour), `${subgraph.number} · `, html("bdi", {}, subgraph.name));
    return html("tr", {},
      html("td", {}, html("bdi", {}, name)),
      html("td", {}, op),
      html("td", {}, place ?? html("span", { class: "muted" }, "not run")),
      html("td", { class: "figure" }, ms === null ? "" : duration(ms)),
      html("td", {}, ...reasons.map((text) => html("p", {}, text)), ...remarks.map((text) => html("p", { class: "muted" }, text))));
  }

  function showPage(from) {
    if (from < 0 || (from && from >= found.length)) return;
    first = from;
    const page = found.slice(first, first + PAGE);
    const range = found.length > PAGE ? `${whole.format(first + 1)} to ${whole.format(first + page.length)} of ` : "";
    byId("rows").replaceChildren(...page.map(row));
    byId("count").textContent = found.length ? range + counted(found.length, "node") : "No node matches.";
    byId("previous").ariaDisabled = first === 0;
    byId("next").ariaDisabled = first + PAGE >= found.length;
    byId("previous").hidden = byId("next").hidden = found.length <= PAGE;
  }

  function narrow(label, members) {
    subset = members && new Set(members);
    byId("subset").hidden = !members;
    byId("subset").textContent = label;
    byId("search").value = byId("where").value = "";
    find();
    goTo("nodes", "search");
  }

  for (const id of ["search", "where", "order"]) byId(id).addEventListener("input", find);
  byId("previous").addEventListener("click", () => showPage(first - PAGE));
  byId("next").addEventListener("click", () => showPage(first + PAGE));
  byId("subset").addEventListener("click", () => narrow("", null));
  for (const button of document.querySelectorAll("[data-group]")) {
    const { label, group } = button.dataset;
    button.addEventListener("click", () => narrow(label, data.groups[group].map((number) => nodes[number])));
  }
  find();
  return narrow;
}
