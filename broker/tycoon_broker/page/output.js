// The end of the chosen job's output. It is polled, since a browser has only six connections to the broker.

import { every, get } from "./broker.js";
import { byId, place, write } from "./dom.js";
import { size, terminalText } from "./text.js";

const POLL_MS = 1000;
const KEPT_CHARS = 100_000;
const NEAR_END = -1;
const AT_ONCE_BYTES = 16 << 20;

/** Returns a function that begins on another job. */
export function followOutput() {
  const [box, note, more] = [byId("output"), byId("output-note"), byId("output-more")];
  let reading = null;

  function take(log, page) {
    for (const { stream, data } of page.pieces) {
      const bytes = Uint8Array.from(atob(data), (char) => char.charCodeAt(0));
      log.text += (log.decoders[stream] ??= new TextDecoder()).decode(bytes, { stream: true });
      log.bytes += bytes.length;
    }
    log.isCut ||= log.text.length > KEPT_CHARS || (log.offset === NEAR_END && page.offset > KEPT_CHARS);
    log.isPartial ||= page.missing.length > 0;
    log.text = log.text.slice(-KEPT_CHARS);
    Object.assign(log, { offset: page.offset, cursor: page.cursor, isWhole: page.finished && !page.more });
    if (!page.pieces.length) return;
    const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 20;
    box.textContent = terminalText(log.text);
    if (isAtEnd) box.scrollTop = box.scrollHeight;
  }

  function words(log) {
    const all = `\`tycoon logs ${log.id}\` prints it all.`;
    if (log.bytes >= log.mostBytes && !log.isWhole) return `Stopped after ${size(log.bytes)}. ${all}`;
    if (log.isPartial) return "Some tasks' output is on hosts that are away.";
    if (log.isCut) return `Only the end is shown. ${all}`;
    return log.bytes ? "" : log.isWhole ? "It wrote nothing." : "It has written nothing yet.";
  }

  const read = every(POLL_MS, async () => {
    const log = reading;
    if (!log || log.isWhole || log.bytes >= log.mostBytes || String(log.id) !== place().get("job")) return;
    try {
      const page = await get(`jobs/${log.id}/output`, { offset: log.offset, cursor: log.cursor, follow: true });
      if (log !== reading) return;
      take(log, page);
      write(note, words(log));
      more.hidden = log.isWhole || log.bytes < log.mostBytes;
      if (page.more) read();
    } catch (error) {
      if (log === reading) write(note, error.message);
    }
  });

  more.onclick = () => {
    reading.mostBytes = reading.bytes + 4 * AT_ONCE_BYTES;
    box.focus();
    read();
  };
  return ({ id, tasks }) => {
    reading = { id, offset: tasks ? 0 : NEAR_END, cursor: "", text: "", bytes: 0, mostBytes: AT_ONCE_BYTES, decoders: {} };
    box.textContent = note.textContent = "";
    more.hidden = true;
    read();
  };
}
