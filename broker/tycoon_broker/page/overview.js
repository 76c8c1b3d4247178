// The account's credits, the cluster's totals and the teams.

import { byId, make, rows, write } from "./dom.js";
import { market } from "./market.js";
import { count, duration, list, number, size } from "./text.js";

const STALE_S = 15;
const MOST_MEMBERS = 8;

function amount({ cpus, mem_bytes, gpus }) {
  const has = (value) => value !== undefined;
  return list(has(cpus) && count(cpus, "core"), has(mem_bytes) && size(mem_bytes), has(gpus) && count(gpus, "GPU")) || "–";
}

function teamRow() {
  const cells = [0, 1, 0, 1, 1, 0, 0, 0].map((isNumber) => make("td", { className: isNumber ? "number" : "" }));
  const update = ({ team, use, is_mine }) => {
    const members = Object.keys(team.members ?? {});
    const others = members.splice(MOST_MEMBERS).length;
    const some = (parts) => Object.fromEntries(Object.entries(parts).filter(([, value]) => value));
    const texts = [
      list(team.name, is_mine && "yours", team.stopped && "stopped"),
      number(team.weight ?? 1),
      members.join(", ") + (others ? ` and ${number(others)} more` : ""),
      number(use.running),
      number(use.waiting),
      ...[some(use.used), some(use.min), use.max].map(amount),
    ];
    texts.forEach((text, at) => write(cells[at], text));
  };
  return { element: make("tr", {}, ...cells), update };
}

const showTeams = rows(byId("teams-list"), teamRow, ({ team }) => team.name);

export function showOverview({ account, balance, arrears, income, paying, lasts_s, age_s, teams }) {
  const notes = [arrears && `owes ${number(arrears)}`, age_s > STALE_S && `the bank last answered ${duration(age_s)} ago`];
  write(byId("account"), account);
  write(byId("balance"), number(balance));
  write(byId("balance-note"), list("credits", ...notes));
  const isBroke = balance <= arrears;
  write(byId("lasts"), isBroke ? "Now" : lasts_s === null ? "Not at this rate" : `in ${duration(lasts_s)}`);
  write(byId("lasts-note"), `paying ${number(paying)}/h, earning ${number(income)}/h`);
  byId("no-teams").hidden = teams.length > 0;
  showTeams(teams);
}

export function showTotals() {
  const up = [...market.hosts.values()].filter((host) => host.state !== "down");
  const sum = (of) => up.reduce((total, host) => total + of(host), 0);
  const [cores, cards, down] = [sum((host) => host.cores), sum((host) => host.cards.length), market.hosts.size - up.length];
  const held = sum((host) => host.cards.filter((card) => card.holders.length).length);
  write(byId("cores"), `${number(sum((host) => host.paid_cores))} of ${number(cores)}`);
  write(byId("cores-note"), list(count(up.length, "host"), down && `${number(down)} down`, cards && `${number(held)} of ${count(cards, "GPU")}`));
  write(byId("price"), cores ? number(sum((host) => host.price * host.cores) / cores) : "–");
}
