// Starts the parts.

document.body.classList.add("ready");
startTimeline();
startGraph(startNodeTable());
choose(0);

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
