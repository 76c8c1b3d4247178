// What the page knows: hosts with the last minutes of who held them, and the account's jobs.

export const HISTORY_S = 300;
const MOST_SAMPLES = 600;
const MOST_FINISHED = 200;

export const market = { account: null, hosts: new Map(), jobs: new Map() };
const pasts = new Map();
const finished = new Set();

export const now = () => Date.now() / 1000;
export const hasEnded = (job) => job.state !== "pending" && job.state !== "running";

/** The samples of a host's cores or of one of its cards. Each has the `jobs` and their `shares`. */
export function past(host, card = "") {
  if (!pasts.has(host)) pasts.set(host, new Map());
  const ofHost = pasts.get(host);
  if (!ofHost.has(card)) ofHost.set(card, []);
  return ofHost.get(card);
}

function record(samples, holders, shareOf) {
  const [last, at] = [samples.at(-1), now()];
  const shares = holders.map(shareOf);
  const isSameJobs = last?.jobs.length === holders.length && holders.every(({ job }, i) => job === last.jobs[i].job);
  if (isSameJobs && shares.every((share, i) => share === last.shares[i])) return;
  const jobs = isSameJobs ? last.jobs : holders.map(({ job, name, owner }) => ({ job, name, owner }));
  samples.push({ at, jobs, shares });
  while (samples.length > MOST_SAMPLES || samples[1]?.at < at - HISTORY_S) samples.shift();
}

export function noteJob(job) {
  market.jobs.set(job.id, job);
  finished.delete(job.id);
  if (hasEnded(job)) finished.add(job.id);
  if (finished.size > MOST_FINISHED) {
    const [oldest] = finished;
    finished.delete(oldest);
    market.jobs.delete(oldest);
  }
}

export function apply({ kind, job, host, holders = [], name }) {
  if (kind === "job") {
    noteJob(job);
  } else if (kind === "host") {
    market.hosts.set(host.name, { ...host, holders });
    const isKnown = host.state !== "down";
    record(past(host.name), isKnown ? holders : [], (holder) => holder.paid_cores);
    for (const card of host.cards) {
      record(past(host.name, card.uuid), isKnown ? card.holders : [], (holder) => (holder.gpu_mem_bytes ? holder.paid : 1));
    }
  } else if (kind === "host_gone") {
    market.hosts.delete(name);
    pasts.delete(name);
  } else if (kind === "reset") {
    for (const known of [market.hosts, market.jobs, finished]) known.clear();
  }
}

/** While nothing is heard, the charts show nothing rather than the last thing. */
export function noteSilence() {
  for (const ofHost of pasts.values()) for (const samples of ofHost.values()) record(samples, [], Number);
}
