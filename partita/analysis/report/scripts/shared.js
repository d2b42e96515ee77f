// The report's data, and the helpers that all its scripts use. They are joined into one module, in assets.py's order.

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

const integers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const fourDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const duration = (ms) => (ms > 0 && ms < 0.001 ? `${fourDigits.format(ms * 1e6)}\u00a0ns` : `${(ms >= 1000 ? integers : fourDigits).format(ms)}\u00a0ms`);
const counted = (count, noun) => `${integers.format(count)} ${noun}${count === 1 ? "" : "s"}`;

// Sets an element's attributes and appends its children. Text stays text: nothing here parses markup.
function fillElement(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// A name in a right-to-left script would draw the figures, brackets and names beside it into its own order. In a
// sentence, a name is what stands in quotes, or else a run of such words and numbers, up to a comma or a colon.
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const WORD = String.raw`(?<![^\s(\[=])(?=[^\s=]*${RIGHT_TO_LEFT.source})[^\s(\["=][^\s=]*(?<![,.:;)\]])`;
const NAME = new RegExp(String.raw`("(?:[^"\\]|\\.)*"|${WORD}(?: ${WORD}| \d+\b)*)`, "u");

function isolateNames(child) {
  if (typeof child !== "string" || !RIGHT_TO_LEFT.test(child)) return child;
  return child.split(NAME).map((part, at) => (at % 2 && RIGHT_TO_LEFT.test(part) ? bdi(part) : part));
}
const bdi = (name) => fillElement(document.createElement("bdi"), {}, name);
const html = (tag, attributes, ...children) => fillElement(document.createElement(tag), attributes, ...children.flatMap(isolateNames));
const svg = (tag, ...rest) => fillElement(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);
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

// The timeline and the graph share one chosen subgraph. A listener gets the node through which it was chosen, if any.
const choiceListeners = [];
let chosen = subgraphs[0];

function choose(number, node) {
  chosen = subgraphs[Math.max(0, Math.min(number, subgraphs.length - 1))];
  for (const listener of choiceListeners) listener(node);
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
