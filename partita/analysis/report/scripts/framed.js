// Adapts the report when the server's web page shows it in a frame.

// Replaces each command-line flag in the text with the label of its field in the page's form, and adds an Apply button
// to each piece of advice. `flag` is a regular expression that finds flags.
function joinPage({ flag, labels }) {
  // A flag that is repeated for each of its values is one field, so its repeats become "and".
  const label = (found, at, text) =>
    !labels[found] ? found : new RegExp(`${found} \\S+ $`).test(text.slice(0, at)) ? "and" : labels[found];
  for (const each of document.querySelectorAll("#advice .muted, #verdict .muted, .warning")) {
    const texts = [...each.childNodes].filter((child) => child instanceof Text);
    for (const text of texts) text.data = text.data.replace(flag, label);
  }
  for (const item of document.querySelectorAll("[data-advice]")) {
    const advice = JSON.parse(item.dataset.advice);
    const button = html("button", { class: "link", "aria-label": `Apply: ${advice.title}` }, "Apply");
    button.addEventListener("click", (event) => event.detail < 2 && parent.postMessage(advice, "*"));
    item.querySelector("p").append(" ", button);
  }
}

addEventListener("message", ({ source, data: message }) => {
  if (source !== parent || parent === window) return;
  if (message === "print") print();
  else if (message.labels) joinPage(message);
});
