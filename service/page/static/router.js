// The address's fragment says which view is open.

import { byId, element } from "./dom.js";
import { clearErrors, guarded } from "./errors.js";

const routes = [];
let opening = new AbortController();

/** `show` gets a signal that aborts when the user moves on, and then the pattern's groups. */
export const route = (pattern, show) => routes.push({ pattern, show });

export const showView = guarded(async () => {
  opening.abort();
  const { signal } = (opening = new AbortController());
  const { pattern, show } = routes.find((each) => each.pattern.test(location.hash)) ?? {};
  clearErrors(document.querySelector("main"));
  dispatchEvent(new Event("viewchange"));
  for (const section of document.querySelectorAll("main > section")) section.hidden = true;
  if (!show) return go("");
  try {
    await show(signal, ...pattern.exec(location.hash).slice(1));
  } catch (error) {
    if (!signal.aborted) throw error;
  }
}, "result");

export async function go(fragment) {
  if (location.hash.slice(1) !== fragment) history.pushState(null, "", `#${fragment}`);
  await showView();
}

/** Moves to a view's heading. A job that ends while the user is typing leaves the cursor where it is. */
export function focusHeading(heading) {
  if (document.activeElement.matches("textarea")) return;
  heading.focus({ preventScroll: true });
  heading.closest("main").scrollIntoView();
  heading.closest("main").scrollTop = 0;
}

/** The view for a result that is a heading and some tables. */
export function showTables(title, ...children) {
  const heading = element("h2", { tabIndex: -1 }, title);
  byId("table-view").replaceChildren(heading, ...children.filter(Boolean));
  byId("table-view").hidden = false;
  focusHeading(heading);
}

addEventListener("hashchange", showView);
