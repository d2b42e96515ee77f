// Sizes, times and counts as people read them.

const EXACT_DB = 300;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const significant = (more) => new Intl.NumberFormat("en", { maximumSignificantDigits: 4, ...more });
const [plain, withSign] = [significant(), significant({ signDisplay: "exceptZero" })];
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const ASSUMED_TIMES =
  "These times rest on assumed speeds. They rank the alternatives, and say nothing of a real device.";

export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const duration = (ms) => `${plain.format(ms)} ms`;
export const signed = (change) => withSign.format(Number(change.toFixed(9)));
export const moment = (iso) => dates.format(new Date(iso));
export const shortId = (id) => id.slice(0, 8);

export function size(bytes) {
  const power = Math.floor(Math.log2(bytes || 1) / 10);
  return `${(bytes / 1024 ** power).toFixed(power && 1)} ${UNITS[power]}`;
}

/** The worst SQNR of a plan's `accuracy`, with its basis. */
export function reached(accuracy) {
  if (!accuracy) return "not checked";
  const worst = Math.min(...Object.values(accuracy.sqnr_db));
  const basis = accuracy.basis === "device" ? "on the device" : "emulated";
  return `${worst < EXACT_DB ? `${worst.toFixed(1)} dB` : "exact"}, ${basis}`;
}
