// Builds elements. Strings always become text, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

/** Wraps a user's text, so that its writing direction doesn't reorder the text around it. */
export const named = (text) => element("bdi", {}, text);
export const note = (...children) => element("p", { className: "muted note" }, ...children);
export const joined = (parts, separator) => parts.filter(Boolean).flatMap((part) => [separator, part]).slice(1);

/** `about` tells a screen reader which row the button is for. */
export const rowButton = (text, about, onclick) =>
  element("button", { type: "button", className: "link", ariaLabel: `${text} ${about}`, onclick }, text);

export function table(headings, rows) {
  const head = element("tr", {}, ...headings.map((text) => element("th", { scope: "col" }, text)));
  const body = element("tbody", {});
  const cell = (content, column) => {
    const made = element("td", {}, content);
    // A narrow screen shows each cell under its own heading.
    made.dataset.heading = head.children[column].textContent;
    return made;
  };
  for (const cells of rows) body.append(element("tr", {}, ...cells.map(cell)));
  return element("div", { className: "sheet" }, element("table", {}, element("thead", {}, head), body));
}
