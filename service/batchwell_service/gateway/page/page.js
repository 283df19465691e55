// The status, once a second.

import { ask, byId, element, number, show, showNotes } from "./common.js";
import { followPipelines, forgetPreview } from "./preview.js";

const REFRESH_MS = 1000;
const HISTORY_POINTS = 120;
const MAX_ROWS = 200;
const STAGES = ["read", "decode", "transform", "encode", "store"];

const rates = [];
let timer;

const rate = (value) => number(value, value > 0 && value < 10 ? 1 : 0);
const percent = (share) => (share === null ? "–" : `${number(share * 100)}%`);
const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const sum = (values) => values.reduce((total, value) => total + value, 0);

// A card stands still while text in it is selected, and says so.
function update(id, draw) {
  const [card, selection] = [byId(id).closest(".card"), getSelection()];
  const isHeld = !selection.isCollapsed && selection.containsNode(card, true);
  card.classList.toggle("held", isHeld);
  if (!isHeld) draw();
}

// A column is [title, cell of a row, class].
function showTable(id, rows, columns, whenEmpty) {
  if (!rows.length) return show(id, element("p", "quiet", whenEmpty));
  const head = element("tr", "", ...columns.map(([title, , kind]) => element("th", kind, title)));
  const body = rows.slice(0, MAX_ROWS).map((row) =>
    element("tr", "", ...columns.map(([title, cell, kind]) => {
      const made = element("td", kind, cell(row));
      made.dataset.title = title; // a narrow window has no row of titles
      return made;
    })));
  const more = rows.length > MAX_ROWS ? `and ${number(rows.length - MAX_ROWS)} more` : "";
  show(id, element("table", "", head, ...body), element("p", "quiet", more));
}

function bar(shares, label) {
  const parts = shares.map(([kind, share]) => {
    const part = element("span", kind);
    part.style.width = `${share * 100}%`;
    return part;
  });
  return element("span", "", element("span", "bar", ...parts), label);
}

const shareBar = (share) => (share === null ? "–" : bar([["", share]], percent(share)));

function stageBar(seconds) {
  const total = sum(Object.values(seconds));
  if (!total) return "–";
  const shares = STAGES.map((stage) => [stage, seconds[stage] / total]);
  const made = bar(shares, `${number(total * 1000, 2)} ms`);
  made.title = shares.map(([stage, share]) => `${stage} ${percent(share)}`).join(", ");
  return made;
}

function bound({ verdict, version, error }) {
  const isBroken = version === null && error;
  const made = element("span", "", isBroken ? "broken" : verdict.bound.replaceAll("_", " "));
  made.dataset.bound = isBroken ? "fault" : verdict.bound;
  made.title = isBroken ? error : verdict.text;
  return made;
}

function showVerdict(verdict) {
  const [title, ...rest] = verdict.text.split(": ");
  byId("verdict").dataset.bound = verdict.bound;
  show("verdict-scope", verdict.pipeline === null ? "" : `Pipeline ${verdict.pipeline}`);
  show("verdict-title", title);
  show("verdict-text", capitalized(rest.join(": ")));
  showRate();
}

function showRate() {
  show("rate", rate(rates.at(-1)));
  const top = Math.max(...rates) || 1;
  const step = 120 / Math.max(rates.length - 1, 1);
  const points = rates.map((value, place) => `${place * step},${31 - (28 * value) / top}`);
  byId("history").setAttribute("points", points.join(" "));
}

function standing({ name, version, error, note, scanning }) {
  const state = version ? "keeps its version, since its reload failed" : "is broken";
  return [
    scanning && `${name} is being scanned: ${scanning}`,
    note && `${name}: ${note}`,
    error && `${name} ${state}: ${error}`,
  ].filter(Boolean);
}

function showPipelines({ pipelines, verdict }) {
  const hasCache = pipelines.some((each) => each.cache_hit_share !== null);
  showTable("pipelines", pipelines, [
    ["Name", (each) => each.name, "name"],
    ["Version", (each) => (each.version ?? "–") + (each.old_versions ? ` (+${each.old_versions} old)` : "")],
    ["Rows", (each) => (each.rows === null ? "–" : number(each.rows)), "number"],
    ["Workers", (each) => number(each.workers), "number"],
    ["Trainers", (each) => number(each.trainers), "number"],
    ["Samples/s", (each) => rate(each.samples_per_second), "number"],
    ["MB/s", (each) => number(each.bytes_per_second / 1e6, 1), "number"],
    ["Bad samples", (each) => number(each.bad_samples), "number"],
    ...(hasCache ? [["Cache hits", (each) => percent(each.cache_hit_share), "number"]] : []),
    ["Work for a sample", (each) => stageBar(each.seconds_per_sample)],
    ["Bound by", bound],
  ], "The pipelines file has none.");
  showNotes("standings", pipelines.flatMap(standing));
  const others = pipelines.filter((each) => each.trainers && each.name !== verdict.pipeline);
  showNotes("other-verdicts", others.map((each) => `${each.name}: ${each.verdict.text}`));
}

function showTrainers(trainers) {
  // The longest waits first only where some must be left out, since moving rows are hard to read.
  if (trainers.length > MAX_ROWS) trainers.sort((a, b) => b.wait_share - a.wait_share);
  showTable("trainers", trainers, [
    ["Trainer", (each) => `#${each.number} ${each.name}`, "name"],
    ["Pipeline", (each) => each.pipeline, "name"],
    ["Rank", (each) => `${each.rank} of ${each.world_size}`, "number"],
    ["Batch size", (each) => number(each.batch_size), "number"],
    ["Epoch", (each) => number(each.epoch), "number"],
    ["Position", (each) => number(each.position), "number"],
    ["Samples/s", (each) => rate(each.samples_per_second), "number"],
    ["Time spent waiting", (each) => shareBar(each.wait_share)],
    ["Bound by", bound],
  ], "No trainer is reading.");
}

function showWorkers(workers) {
  showTable("workers", workers, [
    ["Worker", (each) => each.id, "name"],
    ["Version", (each) => each.version],
    ["Busy processes", (each) => `${each.busy} of ${each.pids.length}`, "number"],
    ["Batches", (each) => number(each.batches), "number"],
    ["Restarts", (each) => number(each.restarts), "number"],
    ["Serves", (each) => each.serves.join(", ") || "–", "name"],
  ], "None. Start batchwell worker with the same pipelines file and Redis.");
  showNotes("turned-away", workers.flatMap((worker) =>
    Object.entries(worker.turned_away).map(([name, why]) =>
      `${worker.id} is turned away from ${name}: ${why}`)));
}

function showStatus(status) {
  const mebibytes = (bytes) => number(bytes / 2 ** 20);
  show("summary", [
    `Version ${status.version}`,
    `${status.broker.kind} broker`,
    `${mebibytes(status.held_bytes)} of ${mebibytes(status.budget_bytes)} MiB held`,
    `${number(status.backlog)} tasks unfinished`,
    `${number(sum(Object.values(status.retries)))} retries`,
  ].join(" · "));
  rates.push(sum(status.pipelines.map((each) => each.samples_per_second)));
  if (rates.length > HISTORY_POINTS) rates.shift();
  update("verdict", () => showVerdict(status.verdict));
  update("pipelines", () => showPipelines(status));
  update("trainers", () => showTrainers(status.trainers));
  update("workers", () => showWorkers(status.workers));
  followPipelines(status.pipelines, status.verdict.pipeline);
}

function showProblem(text) {
  byId("problem").hidden = !text;
  show("problem", text ? `${capitalized(text)}.` : "");
}

function askForToken() {
  show("refusal", sessionStorage.getItem("batchwell-token") ? "That token is wrong." : "");
  sessionStorage.removeItem("batchwell-token");
  showProblem(null);
  document.querySelector("main").hidden = true;
  byId("sign-in").hidden = false;
  byId("token").focus();
}

async function refresh() {
  const main = document.querySelector("main");
  try {
    if (!document.hidden) {
      const status = await ask("v1/status", 10);
      showStatus(status);
      showProblem(status.broker.problem);
      main.hidden = false;
      main.classList.remove("stale");
    }
  } catch (error) {
    forgetPreview();
    if (error.status === 401) return askForToken();
    showProblem(error.message);
    main.classList.add("stale");
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("batchwell-token", byId("token").value.trim());
  byId("sign-in").reset();
  byId("sign-in").hidden = true;
  refresh();
});
byId("legend").append(...STAGES.map((stage) => element("span", `key ${stage}`, stage)));
refresh();
