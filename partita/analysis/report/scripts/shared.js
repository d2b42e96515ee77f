// The data, and what all parts use. The report joins these files into one module, in the order that assets.py gives.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const texts = (numbers) => numbers.map((number) => data.texts[number]);

const subgraphs = data.subgraphs.map((each, number) => {
  const ms = each.phases.reduce((sum, phase) => sum + phase);
  return { ...each, ...data.instances[each.instance], number, ms, end: each.start + ms, nodes: [], targets: [] };
});
const nodes = data.nodes.map(([name, op, subgraph, ms, reasons, remarks]) => ({
  name, ms, op: data.texts[op], subgraph: subgraphs[subgraph], reasons: texts(reasons), remarks: texts(remarks),
}));
for (const node of nodes) node.subgraph?.nodes.push(node);
for (const each of subgraphs) for (const source of each.sources) subgraphs[source].targets.push(each.number);

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const fine = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const duration = (ms) => (ms > 0 && ms < 0.001 ? `${fine.format(ms * 1e6)}\u00a0ns` : `${(ms >= 1000 ? whole : fine).format(ms)}\u00a0ms`);
const counted = (count, noun) => `${whole.format(count)} ${noun}${count === 1 ? "" : "s"}`;

// Children are nodes or plain text. Nothing here parses markup.
function filled(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, ...rest) => filled(document.createElement(tag), ...rest);
const svg = (tag, ...rest) => filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);
const swatch = (fill) => svg("svg", { class: "swatch", "aria-hidden": true }, svg("rect", { width: 10, height: 10, rx: 2, fill }));

function linkButton(action, ...children) {
  const button = html("button", { class: "link" }, ...children);
  button.addEventListener("click", action);
  return button;
}

function goTo(section, focus = section) {
  byId(section).scrollIntoView();
  byId(focus).focus({ preventScroll: true });
}

// One subgraph is chosen, in the timeline and the graph alike.
const choiceListeners = [];
let chosen = subgraphs[0];

function choose(number) {
  chosen = subgraphs[Math.max(0, Math.min(number, subgraphs.length - 1))];
  for (const listener of choiceListeners) listener();
}

function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  });
}

const stepKeys = (back, forward) => ({
  [back]: () => choose(chosen.number - 1),
  [forward]: () => choose(chosen.number + 1),
  Home: () => choose(0),
  End: () => choose(Infinity),
});
