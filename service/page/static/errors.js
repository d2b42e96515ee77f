// Shows each error beside the field at fault.

const SAME_FIELD = { data: "model", graph: "model" };

export function clearErrors(scope = document) {
  for (const note of scope.querySelectorAll(".error[id]")) note.hidden = true;
  for (const control of scope.querySelectorAll("[aria-invalid]")) control.removeAttribute("aria-invalid");
}

export function showError(error, otherwise = "request") {
  const name = SAME_FIELD[error.field] ?? error.field;
  const beside = document.getElementById(`${name}-error`);
  const note = beside ?? document.getElementById(`${otherwise}-error`);
  const control = beside && document.getElementById(name);
  note.textContent = error.message;
  note.hidden = false;
  note.closest("details")?.setAttribute("open", "");
  control?.setAttribute("aria-invalid", "true");
  control?.focus();
  note.scrollIntoView({ block: "nearest" });
}

/** `action` as an event handler whose failure the user sees. */
export const guarded = (action, otherwise) => async (event) => {
  try {
    await action(event);
  } catch (error) {
    showError(error, otherwise);
  }
};
