// The account's jobs, and the one that is chosen: its bid, what holds it back and its output.

import { bidControl } from "./bidding.js";
import { every, get } from "./broker.js";
import { byId, lines, linkTo, make, pager, place, rows, write } from "./dom.js";
import { hasEnded, market, noteJob } from "./market.js";
import { followOutput } from "./output.js";
import { count, list, number, percent } from "./text.js";

const PER_PAGE = 8;
const WHY_MS = 3000;
const rank = (job) => (job.state === "running" ? 0 : job.state === "pending" ? 1 : 2);
const order = (a, b) => rank(a) - rank(b) || b.id - a.id;
const wordsOf = (job) => [job.id, job.name, job.state, job.reason, job.team, job.host, ...job.hosts];
const chosenId = () => Number(place().get("job")) || null;
const chosen = () => market.jobs.get(chosenId());

function jobRow() {
  const [link, state] = [make("a"), make("td")];
  const figures = [0, 1, 2].map(() => make("td", { className: "number" }));
  const update = (job) => {
    write(link, `${job.id} ${job.name}`);
    Object.assign(link, { href: linkTo({ job: job.id }), title: link.textContent, ariaCurrent: job.id === chosenId() });
    write(state, job.state);
    state.dataset.state = job.state;
    const shown = { running: [job.paid_cores, job.bid, job.paying], pending: [null, job.bid] }[job.state] ?? [];
    figures.forEach((cell, at) => write(cell, shown[at] == null ? "" : number(shown[at])));
  };
  return { element: make("tr", {}, make("td", {}, link), state, ...figures), update };
}

function facts(job) {
  const hosts = job.hosts.length > 3 ? count(job.hosts.length, "host") : job.hosts.join(", ") || job.host;
  return list(
    hosts ? `${job.state} on ${hosts}` : job.state,
    job.exit_code !== null && `exit code ${job.exit_code}`,
    job.tasks && `${number(job.tasks.succeeded)} of ${count(job.tasks.total, "task")} done`,
    job.state === "running" && `${count(job.paid_cores, "core")} bought, ${number(job.measured_cores)} used`,
    job.state === "running" && job.gpu_mem_bytes && `${percent(job.paid_gpus)} of a GPU`,
    `spent ${number(job.spent)}${job.budget === null ? "" : ` of ${number(job.budget)}`}`,
  );
}

export function jobsView(redraw) {
  const pick = pager(byId("jobs-pages"), byId("jobs-filter"), PER_PAGE, "jobs", redraw);
  const [show, showWhy] = [rows(byId("jobs-list"), jobRow, (job) => job.id), lines(byId("why"))];
  const [showBid, showOutput] = [bidControl(chosen, redraw), followOutput()];
  let shown = {};

  const readWhy = every(WHY_MS, async () => {
    const id = chosenId();
    if (!id || (chosen() && hasEnded(chosen()) && shown.hasWhy)) return;
    const why = await get(`jobs/${id}/why`).catch((error) => ({ lines: [error.message] }));
    if (id !== chosenId()) return;
    // One that ended long ago is in no list.
    if (why.job?.owner === market.account && hasEnded(why.job) && !chosen()) noteJob(why.job);
    shown.hasWhy = why.job && hasEnded(why.job);
    showWhy(why.lines);
  });

  return () => {
    const job = chosen();
    show(pick([...market.jobs.values()], wordsOf, order));
    byId("job").hidden = !job;
    if (!job) return;
    const standing = list(job.state, job.reason, job.bid.toPrecision(2));
    if (job.id !== shown.id) {
      showWhy([]);
      showOutput(job);
      if (byId("jobs").contains(document.activeElement)) byId("job-title").focus();
    }
    if (job.id !== shown.id || standing !== shown.standing) {
      shown = { id: job.id, standing };
      readWhy();
    }
    write(byId("job-title"), `${job.id} ${job.name}`);
    write(byId("job-facts"), facts(job));
    write(byId("why-title"), { pending: "Why it waits", running: "How it stands" }[job.state] ?? "How it ended");
    showBid(job);
  };
}
