// Everything from the gateway enters the page as a text node, never as markup.

const REFRESH_MS = 1000;
const HISTORY_POINTS = 120;
const MAX_ROWS = 200;
const STAGES = ["read", "decode", "transform", "encode", "store"];

const byId = (id) => document.getElementById(id);
const rates = [];
let previewSeed = 0;
let latestPreview = 0;
let timer;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const rate = (value) => number(value, value > 0 && value < 10 ? 1 : 0);
const percent = (share) => (share === null ? "–" : `${number(share * 100)}%`);
const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const sum = (values) => values.reduce((total, value) => total + value, 0);

async function ask(route, seconds) {
  const token = sessionStorage.getItem("batchwell-token");
  const response = await fetch(route, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(seconds * 1000),
  }).catch(() => {
    throw new Error("the gateway does not answer");
  });
  if (response.ok) return response.json();
  const refusal = await response.json().catch(() => ({}));
  const message = refusal.error?.message ?? `the gateway answers with HTTP ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

// A line is rewritten only if it changed, so that it can be selected and copied.
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function showNotes(id, lines) {
  if (byId(id).textContent === lines.join("")) return;
  byId(id).replaceChildren(...lines.map((line) => element("p", "", line)));
}

// A column is [title, cell of a row, class].
function showTable(id, rows, columns, whenEmpty) {
  if (!rows.length) return byId(id).replaceChildren(element("p", "quiet", whenEmpty));
  const head = element("tr", "", ...columns.map(([title, , kind]) => element("th", kind, title)));
  const body = rows.slice(0, MAX_ROWS).map((row) =>
    element("tr", "", ...columns.map(([, cell, kind]) => element("td", kind, cell(row)))));
  const more = rows.length > MAX_ROWS ? `and ${number(rows.length - MAX_ROWS)} more` : "";
  byId(id).replaceChildren(element("table", "", head, ...body), element("p", "quiet", more));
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

function bound({ verdict }) {
  const made = element("span", "", verdict.bound.replaceAll("_", " "));
  made.dataset.bound = verdict.bound;
  made.title = verdict.text;
  return made;
}

function showVerdict({ verdict, pipelines }) {
  const [title, ...rest] = verdict.text.split(": ");
  byId("verdict").dataset.bound = verdict.bound;
  setText("verdict-scope", verdict.pipeline === null ? "" : `Pipeline ${verdict.pipeline}`);
  setText("verdict-title", title);
  setText("verdict-text", capitalized(rest.join(": ")));
  const others = pipelines.filter((each) => each.trainers && each.name !== verdict.pipeline);
  showNotes("other-verdicts", others.map((each) => `${each.name}: ${each.verdict.text}`));
}

function showRate(pipelines) {
  rates.push(sum(pipelines.map((each) => each.samples_per_second)));
  if (rates.length > HISTORY_POINTS) rates.shift();
  setText("rate", rate(rates.at(-1)));
  const top = Math.max(...rates) || 1;
  const step = 120 / Math.max(rates.length - 1, 1);
  const points = rates.map((value, place) => `${place * step},${31 - (28 * value) / top}`);
  byId("history").setAttribute("points", points.join(" "));
}

function standing({ name, version, error, scanning }) {
  const state = version ? "keeps its version, since its reload failed" : "is broken";
  return [scanning && `${name} is being scanned: ${scanning}`, error && `${name} ${state}: ${error}`].filter(Boolean);
}

function showPipelines(pipelines) {
  const hasCache = pipelines.some((each) => each.cache_hit_share !== null);
  showTable("pipelines", pipelines, [
    ["Name", (each) => each.name],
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
}

function showTrainers(trainers) {
  // The longest waits first only where some must be left out, since moving rows are hard to read.
  if (trainers.length > MAX_ROWS) trainers.sort((a, b) => b.wait_share - a.wait_share);
  showTable("trainers", trainers, [
    ["Trainer", (each) => `#${each.number} ${each.name}`],
    ["Pipeline", (each) => each.pipeline],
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
    ["Worker", (each) => each.id],
    ["Version", (each) => each.version],
    ["Busy processes", (each) => `${each.busy} of ${each.pids.length}`, "number"],
    ["Batches", (each) => number(each.batches), "number"],
    ["Restarts", (each) => number(each.restarts), "number"],
    ["Serves", (each) => each.serves.join(", ") || "–"],
  ], "None. Start batchwell worker with the same pipelines file and Redis.");
  showNotes("turned-away", workers.flatMap((worker) =>
    Object.entries(worker.turned_away).map(([name, why]) =>
      `${worker.id} is turned away from ${name}: ${why}`)));
}

function showStatus(status) {
  const mebibytes = (bytes) => number(bytes / 2 ** 20);
  setText("summary", [
    `Version ${status.version}`,
    `${status.broker.kind} broker`,
    `${mebibytes(status.held_bytes)} of ${mebibytes(status.budget_bytes)} MiB held`,
    `${number(status.backlog)} tasks unfinished`,
    `${number(sum(Object.values(status.retries)))} retries`,
  ].join(" · "));
  showVerdict(status);
  showRate(status.pipelines);
  showPipelines(status.pipelines);
  showTrainers(status.trainers);
  showWorkers(status.workers);
  offerPreviews(status.pipelines.map((each) => each.name), status.verdict.pipeline);
}

function offerPreviews(names, first) {
  const choice = byId("previewed");
  if (JSON.stringify([...choice.options].map((each) => each.value)) === JSON.stringify(names)) return;
  choice.replaceChildren(...names.map((name) => new Option(name, name, false, name === first)));
  showPreview();
}

function sampleCard({ row, panels }) {
  return element("div", "sample", ...panels.map(({ title, image }, place) => {
    const caption = place ? title : `row ${row}: ${title}`;
    const picture = Object.assign(new Image(), { src: image, alt: `Row ${row}` });
    return element("figure", "", picture, element("figcaption", "", caption));
  }));
}

async function showPreview() {
  const turn = ++latestPreview;
  const query = new URLSearchParams({ pipeline: byId("previewed").value, seed: previewSeed });
  byId("another").disabled = true;
  byId("samples").classList.add("stale");
  const preview = await ask(`v1/preview?${query}`, 40).catch((error) => ({ error }));
  if (turn !== latestPreview) return;
  const { samples = [], fields = [], bad = [], error } = preview;
  byId("another").disabled = false;
  byId("samples").classList.remove("stale");
  byId("samples").replaceChildren(...samples.map(sampleCard));
  byId("fields").replaceChildren(...fields.flatMap(({ name, value }) =>
    [element("dt", "", name), element("dd", "", value)]));
  showNotes("preview-notes", error
    ? [`No preview: ${error.message}`]
    : bad.map(({ name, reason }) => `${name} is a bad sample (${reason}); another stands in.`));
}

function showProblem(text) {
  byId("problem").hidden = !text;
  setText("problem", text ? `${capitalized(text)}.` : "");
}

function askForToken() {
  setText("refusal", sessionStorage.getItem("batchwell-token") ? "That token is wrong." : "");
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
byId("previewed").addEventListener("change", showPreview);
byId("another").addEventListener("click", () => {
  previewSeed += 1;
  showPreview();
});
byId("legend").append(...STAGES.map((stage) => element("span", `key ${stage}`, stage)));
refresh();
