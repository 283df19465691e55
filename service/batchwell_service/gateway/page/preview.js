// The preview, which follows its pipeline's version and the gateway's returns.

import { ask, byId, element, number, show, showNotes } from "./common.js";

const RETRY_MS = 3000;

let pipelines = [];
let shownFor = null; // what the preview was last asked for, or null if it must be asked for again
let retryAt = Infinity;
let latestTurn = 0;

export function followPipelines(listed, first) {
  pipelines = listed;
  const choice = byId("previewed");
  const names = listed.map((each) => each.name);
  if (JSON.stringify([...choice.options].map((each) => each.value)) !== JSON.stringify(names)) {
    const served = listed.find((each) => each.version)?.name;
    const chosen = names.includes(choice.value) ? choice.value : (first ?? served);
    const short = names.map(shortened);
    const labels = new Set(short).size === names.length ? short : names;
    choice.replaceChildren(...names.map((name, at) => new Option(labels[at], name, false, name === chosen)));
  }
  if (shownFor !== subject() || performance.now() > retryAt) showPreview();
}

export function forgetPreview() {
  shownFor = null;
}

// An option cannot wrap, and a narrow window would cut off its end, where names tend to differ.
function shortened(name) {
  const letters = [...name];
  return letters.length > 32 ? `${letters.slice(0, 14).join("")}…${letters.slice(-17).join("")}` : name;
}

const chosenPipeline = () => pipelines.find((each) => each.name === byId("previewed").value);

function subject() {
  const { name, version, error, note } = chosenPipeline() ?? {};
  return JSON.stringify([name, version ?? error ?? note]);
}

function sampleCard({ row, name, panels, more_panels: more }) {
  const figures = panels.map(({ title, image }, place) => {
    const named = title.includes(name) ? title : `${name}\n${title}`;
    const picture = Object.assign(new Image(), { src: image, alt: `Row ${row}` });
    const caption = element("figcaption", "", place ? title : `row ${row}: ${named}`);
    return element("figure", "", picture, caption);
  });
  return element("div", "sample", ...figures, more ? `and ${number(more)} more pictures` : "");
}

function fetchPreview(pipeline, seed) {
  if (!pipeline) return { error: { message: "there is no pipeline" } };
  if (!pipeline.version) return { error: { message: pipeline.error ?? pipeline.note ?? "its data are being scanned" } };
  const query = new URLSearchParams({ pipeline: pipeline.name, seed });
  // Without a code, the refusal is a proxy's or the network's.
  return ask(`v1/preview?${query}`, 40).catch((error) =>
    ({ error, mayPass: (error.code ?? "unavailable") === "unavailable" }));
}

async function showPreview() {
  const [turn, pipeline, seed] = [++latestTurn, chosenPipeline(), byId("seed").value.trim()];
  [shownFor, retryAt] = [subject(), Infinity];
  byId("samples").classList.add("stale");
  const preview = await fetchPreview(pipeline, seed);
  if (turn !== latestTurn) return;
  const { samples = [], fields = [], more_fields: more, bad = [], bucket, error, mayPass } = preview;
  if (mayPass) retryAt = performance.now() + RETRY_MS;
  byId("samples").classList.remove("stale");
  byId("samples").replaceChildren(...samples.map(sampleCard));
  const listed = more ? [...fields, { name: "…", value: `and ${number(more)} more` }] : fields;
  byId("fields").replaceChildren(...listed.flatMap(({ name, value }) =>
    [element("dt", "", name), element("dd", "", value)]));
  const group = bucket ? `, bucket ${bucket.number} of ${bucket.count}` : "";
  show("preview-scope", error ? "" : `${pipeline.name}, version ${pipeline.version}, seed ${seed}${group}`);
  showNotes("preview-notes", error
    ? [`No preview: ${error.message}`]
    : bad.map(({ name, reason }) => `${name} is a bad sample (${reason}); another stands in.`));
}

// Enter in the seed's field changes it, and must not also send the form.
byId("choice").addEventListener("submit", (event) => event.preventDefault());
byId("choice").addEventListener("change", showPreview);
byId("another").addEventListener("click", () => {
  const seed = byId("seed");
  seed.value = /^\s*\d+\s*$/.test(seed.value) ? BigInt(seed.value) + 1n : 0;
  showPreview();
});
