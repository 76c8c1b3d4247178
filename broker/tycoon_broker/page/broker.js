// Calls to the broker. The token stays in this tab, and is sent in nothing but a header.

import { linkTo, place } from "./dom.js";

const REPLY_MS = 15_000;
const SILENCE_MS = 25_000; // The stream says something every 10 s.

export class Refusal extends Error {
  constructor({ status, code, detail, hint }) {
    super([detail, hint].filter(Boolean).join(" "));
    Object.assign(this, { status, code, detail });
  }
}

/** Moves a token from the address into the tab's storage. */
export function takeToken() {
  const token = place().get("token");
  if (token === null) return;
  sessionStorage.setItem("token", token.replace(/[^\w=-]/g, ""));
  history.replaceState(null, "", linkTo({ token: null }));
}

export const hasToken = () => Boolean(sessionStorage.getItem("token"));
export const forgetToken = () => sessionStorage.removeItem("token");

async function request(path, options) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const reply = await fetch(`/v1/${path}`, { ...options, headers, cache: "no-store", redirect: "error" }).catch(() => {
    throw new Refusal({ status: 503, detail: "The broker does not answer." });
  });
  if (!reply.ok) throw new Refusal(await reply.json());
  return reply;
}

export async function get(path, query = {}) {
  return (await request(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(REPLY_MS) })).json();
}

export async function put(path, body) {
  const options = { method: "PUT", body: JSON.stringify(body), signal: AbortSignal.timeout(REPLY_MS) };
  return (await request(path, options)).json();
}

/**
 * Passes on each event, and says whenever no more are queued, until the stream breaks or `stop` is aborted.
 * EventSource cannot send a header.
 */
export async function follow(onEvent, onCurrent, stop) {
  const giveUp = () => setTimeout(() => stop.abort(), SILENCE_MS);
  let [timer, rest, before] = [giveUp(), "", ""];
  try {
    const reply = await request("events?follow=true", { signal: stop.signal });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let part; !(part = await reader.read()).done; ) {
      clearTimeout(timer);
      timer = giveUp();
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      for (const line of lines) {
        if (line.startsWith("id: ") && before !== "more: true") onCurrent();
        before = line;
        if (!line.startsWith("data: ")) continue;
        const event = JSON.parse(line.slice("data: ".length));
        if (!event.kind) throw new Refusal(event);
        onEvent(event);
      }
    }
  } finally {
    clearTimeout(timer);
    stop.abort();
  }
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Runs `work` now and then, one at a time, while the page is seen and signed in. Returns a way to hurry it. */
export function every(ms, work) {
  let [wake, isDue] = [() => {}, false];
  (async () => {
    for (;;) {
      isDue = false;
      if (!document.hidden && hasToken()) await work().catch(reportError);
      if (!isDue) await new Promise((resolve) => setTimeout((wake = resolve), ms));
    }
  })();
  return () => {
    isDue = true;
    wake();
  };
}
