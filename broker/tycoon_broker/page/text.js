// Numbers as people read them, and users' text as nothing but text.

const UNPRINTABLE = /[\p{Cc}\p{Zl}\p{Zp}\u200e\u200f\u202a-\u202e\u2066-\u2069]/gu;
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const small = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

function spell(char) {
  const code = char.codePointAt(0);
  return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
}

/** Control characters are spelt out, so that a name can neither hide nor reorder what is beside it. */
export const printable = (text) => text.replace(UNPRINTABLE, spell);

/** Colours are dropped, and of a line that was drawn again and again only the last state is kept. */
export function terminalText(text) {
  const lines = text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").split("\n");
  return lines.map((line) => (line.split("\r").findLast(Boolean) ?? "").split("\t").map(printable).join("\t")).join("\n");
}

export const number = (value) => (value < 1 ? small : value < 1000 ? short : whole).format(value);
export const count = (value, unit) => `${number(value)} ${unit}${number(value) === "1" ? "" : "s"}`;
export const percent = (part) => `${Math.round(part * 100)}%`;
export const size = (bytes) => (bytes < 2 ** 30 ? `${number(bytes / 2 ** 20)} MiB` : `${number(bytes / 2 ** 30)} GiB`);
export const list = (...parts) => parts.filter(Boolean).join(" · ");

export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${Math.floor(seconds)} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return count(Math.floor(minutes / 1440), "day");
}
