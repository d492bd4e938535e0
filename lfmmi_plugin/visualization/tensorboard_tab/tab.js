// The front end of the TensorBoard tab. The server renders all HTML, and this module fetches it.

import { expandRow, installEventHandlers, sortTable } from "../page.js";

const POLL_INTERVAL_MS = 3000;
const main = document.createElement("main");
let fingerprint; // the fingerprint of the displayed data
let selectedStep; // the slider's step, or undefined to follow the latest step

// Fetches `endpoint` for the runs and the dataset selected in the dropdowns.
async function fetchJson(endpoint, extraParameters = {}) {
  const selections = [...main.querySelectorAll("select")].map(({ name, value }) => [name, value]);
  const query = new URLSearchParams([...selections, ...Object.entries(extraParameters)]);
  const response = await fetch(new URL(`../${endpoint}?${query}`, import.meta.url));
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// Wraps `task` so that all calls during one execution trigger a single further execution.
function coalesceCalls(task, onError) {
  let isPending = false;
  let isRunning = false;
  return async () => {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    while (isPending) {
      isPending = false;
      await task().catch(onError);
    }
    isRunning = false;
  };
}

function renderDetail(name, cell) {
  cell.innerHTML = '<label>Training step <input type="range"> <output></output></label><div></div>';
  const [slider, label, figure] = cell.querySelectorAll("input, output, div");
  let steps;
  const updateFigure = coalesceCalls(async () => {
    const result = await fetchJson("utterance", { name, step: selectedStep ?? "" });
    if (!steps) {
      steps = result.steps;
      Object.assign(slider, { max: steps.length - 1, disabled: steps.length < 2 });
      slider.value = steps.indexOf(result.step);
    }
    label.textContent = result.step;
    figure.innerHTML = result.html;
  }, (error) => (figure.textContent = error.message));
  slider.oninput = () => {
    selectedStep = slider.value === slider.max ? undefined : steps[slider.value];
    updateFigure();
  };
  updateFigure();
}

// Reloads the page, preserving the expanded elements and the sort order.
const loadPage = coalesceCalls(async () => {
  const result = await fetchJson("page");
  const expandedName = main.querySelector("tr.open")?.dataset.name;
  const sortHeader = main.querySelector("[aria-sort]");
  const results = main.querySelector("#results");
  main.style.minHeight = `${scrollY + innerHeight}px`; // preserves the scroll position
  main.innerHTML = result.html;
  fingerprint = result.stamp;
  if (results?.open) main.querySelector("#results")?.setAttribute("open", "");
  if (sortHeader && main.querySelector("#utterances")) {
    sortTable(sortHeader.cellIndex, sortHeader.getAttribute("aria-sort") === "descending");
  }
  expandRow(expandedName, renderDetail);
}, (error) => (main.textContent = error.message));

export function render() {
  const href = new URL("../page.css", import.meta.url);
  document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  document.body.append(main);
  installEventHandlers(renderDetail);
  main.addEventListener("change", ({ target }) => target.matches("select") && loadPage());
  loadPage();
  // A poll fails while TensorBoard restarts, so errors are ignored and the page is kept.
  const pollForChanges = coalesceCalls(
    async () => (await fetchJson("stamp")).stamp !== fingerprint && loadPage(),
    () => {},
  );
  setInterval(pollForChanges, POLL_INTERVAL_MS);
}
