// Starts each part of the report, and sets up printing, links and the search key.

// Isolate the right-to-left names in the text that the templates wrote.
for (const element of document.querySelectorAll("section :not(bdi, option, noscript, textarea)")) {
  for (const child of [...element.childNodes]) {
    if (child instanceof Text && RIGHT_TO_LEFT.test(child.data)) child.replaceWith(...isolateNames(child.data));
  }
}

document.body.classList.add("ready");
startTimeline();
startSheets();
startGraph(startNodeTable());
choose(0);

addEventListener("beforeprint", () => {
  const folded = document.querySelectorAll("details:not([open])");
  for (const each of folded) each.open = true;
  addEventListener("afterprint", () => folded.forEach((each) => (each.open = false)), { once: true });
});

// In a frame, a link to a fragment would load the page around it.
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    goTo(link.getAttribute("href").slice(1));
  });
}

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  goTo("nodes", "search");
});
