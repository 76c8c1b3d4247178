// The control that changes a bid. The broker works out what each would buy, with the hosts' own rule.

import { every, get, put } from "./broker.js";
import { byId, make, rows, write } from "./dom.js";
import { hasEnded } from "./market.js";
import { count, number, percent } from "./text.js";

const PREVIEW_MS = 2000;
const rounded = (rate, digits) => Number(rate.toPrecision(digits));

export function bidControl(chosen, redraw) {
  const [form, slider, rate] = [byId("bid"), byId("bid-slider"), byId("bid-rate")];
  // The slider spans the urgencies, which are far apart, so it is logarithmic. Its left end bids nothing.
  let [shownId, isEdited, least, most] = [null, false, 0.1, 1000];

  async function send(request) {
    const { id } = chosen();
    write(byId("bid-outcome"), "Bidding…");
    let outcome;
    try {
      const job = await put(`jobs/${id}/bid`, request);
      const when = job.reason === "host_unreachable" ? ", from when its host answers" : "";
      outcome = `Job ${id} now bids ${number(job.bid)} credits/h${when}.`;
      if (id === shownId) [isEdited, rate.value] = [false, rounded(job.bid, 6)];
    } catch (error) {
      outcome = `The bid was not confirmed. ${error.message}`;
    }
    write(byId("bid-outcome"), outcome);
    readPreview();
  }

  const showUrgencies = rows(byId("urgencies"), () => {
    const [name, share, cost] = [make("b"), make("span", { className: "quiet" }), make("span", { className: "quiet" })];
    const element = make("button", { type: "button" }, name, share, cost);
    const update = (line) => {
      write(name, line.urgency);
      write(share, line.gpus === null ? count(line.cores, "core") : `${percent(line.gpus)} GPU`);
      write(cost, `${number(line.paying)}/h`);
      element.title = `Bid ${number(line.bid)} credits/h`;
      element.ariaPressed = line.urgency === chosen()?.urgency;
      element.onclick = () => send({ urgency: line.urgency });
    };
    return { element, update };
  });

  function words(job, line) {
    const card = line.gpus === null ? "" : ` and ${percent(line.gpus)} of a GPU`;
    const buys = `${number(line.bid)} credits/h buys about ${count(line.cores, "core")}${card}`;
    const cost = line.paying ? `costs ${number(line.paying)} credits/h` : "costs nothing";
    const goal = job.goal ? " Setting a bid ends the job's goal." : "";
    return `${job.state === "pending" ? "Once it runs, a" : "A"} bid of ${buys}, and ${cost}.${goal}`;
  }

  function placeSlider() {
    slider.value = rate.valueAsNumber > 0 ? 1 + (99 * Math.log(rate.valueAsNumber / least)) / Math.log(most / least) : 0;
  }

  const readPreview = every(PREVIEW_MS, async () => {
    const job = chosen();
    if (!job || hasEnded(job)) return;
    try {
      const lines = await get(`jobs/${job.id}/preview`, rate.validity.valid ? { bid: rate.valueAsNumber } : {});
      if (job.id !== shownId || !lines.length) return;
      const [urgencies, own] = [lines.filter((line) => line.urgency), lines.find((line) => !line.urgency)];
      showUrgencies(urgencies);
      write(byId("bid-preview"), own ? words(job, own) : "A bid is 0 to 1,000,000,000 credits an hour.");
      if (!isEdited) {
        [least, most] = [urgencies[0].bid, Math.max(urgencies.at(-1).bid, job.bid)];
        placeSlider();
      }
    } catch (error) {
      write(byId("bid-preview"), error.message);
    }
  });

  function edited() {
    isEdited = true;
    slider.ariaValueText = `${rate.value} credits an hour`;
    write(byId("bid-outcome"), "");
    readPreview();
  }

  slider.oninput = () => {
    const step = slider.valueAsNumber;
    rate.value = step && rounded(least * (most / least) ** ((step - 1) / 99), 3);
    edited();
  };
  slider.onkeydown = (event) => event.key === "Enter" && (event.preventDefault(), form.requestSubmit());
  rate.oninput = () => {
    placeSlider();
    edited();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    send({ bid: rate.valueAsNumber }).then(redraw);
  };

  let shownBid;
  return (job) => {
    form.hidden = hasEnded(job);
    if (job.id !== shownId) {
      [shownId, isEdited, shownBid] = [job.id, false, null];
      showUrgencies([]);
      write(byId("bid-preview"), "…");
      write(byId("bid-outcome"), "");
    }
    const bid = rounded(job.bid, job.urgency || job.goal ? 3 : 15);
    // Replacing the value would undo a selection that was made in order to type over it.
    if (!isEdited && bid !== shownBid && (shownBid === null || document.activeElement !== rate)) {
      rate.value = shownBid = bid;
      slider.ariaValueText = `${bid} credits an hour`;
      readPreview();
    }
  };
}
