// A request as a command for a POSIX shell.

const word = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// -F gives meaning to ; and , in a file's name, and takes "-" for standard input.
function fileName(name) {
  return /^\w[\w.-]*$/.test(name) ? name : `"./${name.replace(/["\\]/g, "\\$&")}"`;
}

function formFlag([name, value]) {
  if (value instanceof File) return `-F ${word(`${name}=@${fileName(value.name)}`)}`;
  // -F would read a file for a value that starts with @ or <, and cut it at a semicolon.
  return `${/^[\w.=-]*$/.test(value) ? "-F" : "--form-string"} ${word(`${name}=${value}`)}`;
}

/** `example` names a built-in file to fetch first. The token itself is never shown. */
export function curlCommand(fields, example, needsToken) {
  const curl = (flags, path) => [
    `curl ${flags} ${word(new URL(path, location.href).href)}`,
    ...(needsToken ? ['-H "Authorization: Bearer $PARTITA_TOKEN"'] : []),
  ];
  const commands = [[...curl("--fail-with-body", "v1/partitions"), ...fields.map(formFlag)]];
  if (example) commands.unshift(curl("-fsSO", `v1/examples/${example}`));
  return commands.map((parts) => parts.join(" \\\n  ")).join(" &&\n");
}
