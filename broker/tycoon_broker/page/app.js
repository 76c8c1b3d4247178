// Signs in, keeps the stream of events going, and draws the view that the address names.

import { every, follow, forgetToken, get, hasToken, sleep, takeToken } from "./broker.js";
import { byId, linkTo, place, write } from "./dom.js";
import { hostsView, hostView } from "./hosts.js";
import { jobsView } from "./jobs.js";
import { apply, market, noteJob, noteSilence } from "./market.js";
import { showOverview, showTotals } from "./overview.js";

const OVERVIEW_MS = 2000;
const RETRY_MS = 1000;
const TICK_MS = 1000;
const FRAME_MS = 150;
const UNSEEN_MS = 30_000;
const SIGN_IN = "Run `tycoon dashboard` to sign in.";

takeToken();
const views = { hosts: hostsView(draw), host: hostView(), teams: () => {} };
const showJobs = jobsView(draw);
let [timer, drawAfter, stream] = [null, 0, null];

function draw() {
  if (document.hidden || !market.account) return;
  const began = performance.now();
  const view = place().get("view") === "teams" ? "teams" : place().get("host") ? "host" : "hosts";
  for (const name of Object.keys(views)) byId(name).hidden = name !== view;
  Object.assign(byId("to-hosts"), { href: linkTo({ view: null, host: null }), ariaCurrent: view !== "teams" });
  Object.assign(byId("to-teams"), { href: linkTo({ view: "teams", host: null }), ariaCurrent: view === "teams" });
  views[view]();
  showJobs();
  showTotals();
  drawAfter = performance.now() + Math.max(FRAME_MS, 5 * (performance.now() - began));
}

/** However fast events come, drawing leaves most of the time to whoever is typing. */
function drawSoon() {
  timer ??= setTimeout(() => {
    timer = null;
    draw();
  }, drawAfter - performance.now());
}

function say(connection, label, trouble = "") {
  document.body.dataset.connection = connection;
  write(byId("connection"), label);
  write(byId("trouble"), trouble);
  byId("trouble").hidden = !trouble;
}

function signOut(cause) {
  forgetToken();
  document.querySelector("main").inert = true;
  say("out", "Signed out", `${cause} ${SIGN_IN}`);
}

async function readOverview() {
  const overview = await get("overview");
  market.account = overview.account;
  document.querySelector("main").hidden = false;
  showOverview(overview);
}

/** The stream begins with what is under way, and these ended before. */
async function readFinished() {
  for (const job of await get("jobs", { limit: 1, finished: 20 })) if (job.ended_at && !market.jobs.has(job.id)) noteJob(job);
  drawSoon();
}

function onEvent(event) {
  apply(event);
  if (event.kind === "reset") {
    say("loading", "Loading");
    readFinished().catch(() => {}); // The page is of use without them.
  }
  drawSoon();
}

function onCurrent() {
  if (document.body.dataset.connection !== "loading") return;
  draw();
  say("live", "Live");
}

async function watch() {
  for (; hasToken(); await sleep(RETRY_MS)) {
    if (document.hidden) continue;
    try {
      await readOverview();
      await follow(onEvent, onCurrent, (stream = new AbortController()));
    } catch (error) {
      if (error.status === 401) {
        noteSilence();
        return signOut(error.code === "token_expired" ? "This sign-in has expired." : error.detail);
      }
    }
    noteSilence();
    if (document.hidden) say("paused", "Paused");
    else say("away", "Reconnecting", "The broker does not answer, so these figures are old. Running jobs go on.");
  }
  signOut("This tab is not signed in.");
}

// A tab that nobody looks at costs the broker nothing, and leaves its connection to those that are seen.
let unseen;
document.onvisibilitychange = () => {
  clearTimeout(unseen);
  if (document.hidden) unseen = setTimeout(() => stream?.abort(), UNSEEN_MS);
  drawSoon();
};
addEventListener("hashchange", () => {
  // Left for the next page to take, or a refusal that reaches this one would forget the new token.
  if (place().has("token")) return location.reload();
  draw();
  if (document.activeElement.closest("[hidden]") || document.activeElement === document.body) {
    document.querySelector("main section:not([hidden]) :is(a, input)")?.focus({ preventScroll: true });
  }
});
byId("skip").onclick = () => byId("jobs-filter").focus();
byId("theme").value = document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
byId("theme").onchange = ({ target }) => {
  localStorage.setItem("theme", (document.documentElement.dataset.theme = target.value));
  draw();
};

setInterval(drawSoon, TICK_MS);
// A quiet stream learns later than this that the token has expired or the broker is away.
every(OVERVIEW_MS, async () => market.account && readOverview().catch((error) => stream?.abort(error)));
watch();
