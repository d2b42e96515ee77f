// Takes dropped and chosen files, and lists each with a role that the user can change.

import { byId, element, named, rowButton } from "../dom.js";
import { guarded } from "../errors.js";
import { size } from "../figures.js";
import { draft, onDraft } from "./draft.js";
import { TYPED_ROLES, entryOf, isLost, textOf, withEntry, withNewEntries } from "./files.js";
import { ROLES } from "./roles.js";
import { replaceDraft } from "./undo.js";

function row(entry, files) {
  const options = ROLES.map(({ name, label }) => new Option(label, name, false, name === entry.role));
  const roles = element("select", { id: `role-${entry.id}`, ariaLabel: `Role of ${entry.name}` }, ...options);
  roles.addEventListener("change", guarded(() => {
    const role = roles.value;
    roles.value = entry.role;
    replaceDraft(withEntry(draft(), { ...entry, role }), `${entry.name} has a new role.`);
    byId(roles.id).focus();
  }));
  const removal = rowButton("Remove", entry.name, () => {
    replaceDraft({ ...draft(), files: files.filter(({ id }) => id !== entry.id) }, `${entry.name} was removed.`);
    byId("model").focus();
  });
  const lost = isLost(entry, files);
  const detail = element("small", { className: lost ? "error" : "muted" }, lost ? "Choose it again" : size(entry.size));
  return element("li", {}, element("span", {}, named(entry.name), " ", detail), roles, removal);
}

export function listFiles() {
  const { files, values } = draft();
  // Once its text is edited, a file no longer says what is sent.
  const shown = files.filter((entry) => !TYPED_ROLES.includes(entry.role) || textOf(entry) === values[entry.role]);
  byId("files").replaceChildren(...shown.map((entry) => row(entry, files)));
}

async function take(files, role) {
  const entries = (await Promise.all(files.map(entryOf))).map((entry) => ({ ...entry, role: role ?? entry.role }));
  const what = files.length === 1 ? `${files[0].name} was` : `${files.length} files were`;
  replaceDraft(withNewEntries(draft(), entries), `${what} added.`);
}

onDraft(listFiles);
byId("model").addEventListener("change", guarded(({ target }) => {
  const files = [...target.files];
  // Otherwise, choosing the same file again would do nothing.
  target.value = "";
  return files.length && take(files);
}));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", guarded((event) => {
  const files = [...event.dataTransfer.files];
  document.body.classList.remove("dragging");
  if (!files.length) return;
  event.preventDefault();
  return take(files, files.length === 1 ? TYPED_ROLES.find((role) => role === event.target.id) : null);
}));
