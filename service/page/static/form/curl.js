// Writes the form as a curl command for a POSIX shell.

import { byId } from "../dom.js";
import { browserStorage } from "../storage.js";
import { draft, onDraft, typedFields } from "./draft.js";
import { modelEntries, optionEntries } from "./files.js";

const word = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// -F gives meaning to ; and , in a file's name, and takes "-" for standard input.
function fileFlag({ role, name }) {
  return `-F ${word(`${role}=@${/^\w[\w.-]*$/.test(name) ? name : `"./${name.replace(/["\\]/g, "\\$&")}"`}`)}`;
}

// -F would read a file for a value that starts with @ or <, and cut it at a semicolon.
const textFlag = ([name, text]) => `${/^[\w.=-]*$/.test(text) ? "-F" : "--form-string"} ${word(`${name}=${text}`)}`;
const sentFiles = ({ files }) => [...modelEntries(files), ...optionEntries(files)];
const requestOf = (each) => JSON.stringify([sentFiles(each), typedFields(each, ["sweep"])]);

/** Builds one curl command. It names the token's variable, so the token itself is never shown. */
function curl(flags, path, fields = []) {
  const credentials = byId("sign-in") ? ['-H "Authorization: Bearer $PARTITA_TOKEN"'] : [];
  return [`curl ${flags} ${word(new URL(path, location.href).href)}`, ...credentials, ...fields].join(" \\\n  ");
}

/** Says whether the command makes the open plan. It follows the form, which that plan may not have come from. */
function commandNote() {
  const id = /^#([0-9a-f]+)$/.exec(location.hash)?.[1];
  if (!id) return "";
  const made = browserStorage.get(`made:${id}`);
  if (!made) return "It is for the form. The open plan was made elsewhere, and its request is not known here.";
  if (requestOf(made.draft) === requestOf(draft())) return "It makes the open plan.";
  return "It is for the form, not for the open plan. “Edit its request” puts that plan's request in the form.";
}

function showCommand() {
  const files = sentFiles(draft());
  const fields = [...files.map(fileFlag), ...typedFields(draft(), ["sweep"]).map(textFlag)];
  const downloads = files.filter(({ isExample }) => isExample).map(({ name }) => curl("-fsSO", `v1/examples/${name}`));
  byId("command").hidden = !files.some(({ role }) => role === "model");
  byId("curl").textContent = [...downloads, curl("--fail-with-body", "v1/partitions", fields)].join(" &&\n");
  byId("curl-note").textContent = commandNote();
  byId("copy").textContent = "Copy";
}

async function copyCommand() {
  // Plain HTTP has no clipboard API, except on localhost.
  const copied = await navigator.clipboard?.writeText(byId("curl").textContent).then(() => true, () => false);
  if (!copied) getSelection().selectAllChildren(byId("curl"));
  byId("copy").textContent = copied || document.execCommand("copy") ? "Copied" : "Selected: copy it now";
}

onDraft(showCommand);
addEventListener("viewchange", showCommand);
byId("copy").addEventListener("click", copyCommand);
