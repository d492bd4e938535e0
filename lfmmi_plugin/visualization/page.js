// Behaviour shared by the report and the tab: tooltips, table sorting and row expansion.

const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

// `renderDetail(name, cell)` renders the figure of the utterance `name` into the table cell `cell`.
export function installEventHandlers(renderDetail) {
  const tooltip = document.body.appendChild(createElement("div", { id: "tip", hidden: true }));
  addEventListener("mousemove", ({ target, clientX, clientY }) => {
    tooltip.textContent = target.dataset?.tip ?? "";
    tooltip.hidden = !tooltip.textContent;
    tooltip.style.left = `${Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
    tooltip.style.top = `${Math.min(clientY + 14, innerHeight - tooltip.offsetHeight - 4)}px`;
  });
  const handleActivation = ({ target }) => {
    const header = target.closest("th[data-sorts]");
    const row = target.closest("tr[data-name]");
    if (header) sortTable(header.cellIndex, header.getAttribute("aria-sort") === "ascending");
    if (row) expandRow(row.classList.contains("open") ? null : row.dataset.name, renderDetail);
  };
  addEventListener("click", handleActivation);
  addEventListener("keydown", (event) => event.key === "Enter" && handleActivation(event));
}

export function sortTable(columnIndex, descending) {
  const table = document.getElementById("utterances");
  const detail = document.getElementById("detail");
  const header = table.tHead.rows[0].cells[columnIndex];
  const compareCells = header.dataset.sorts === "numbers"
    ? (a, b) => a.dataset.value - b.dataset.value || 0
    : (a, b) => a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
  const rows = [...table.querySelectorAll("tr[data-name]")];
  const sign = descending ? -1 : 1;
  rows.sort((a, b) => compareCells(a.cells[columnIndex], b.cells[columnIndex]) * sign);
  table.tBodies[0].append(...rows);
  table.querySelector(".open")?.after(detail);
  table.querySelector("[aria-sort]").removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

// Expands the row of the utterance `name`, and collapses all other rows.
export function expandRow(name, renderDetail) {
  document.getElementById("detail")?.remove();
  for (const row of document.querySelectorAll("tr[data-name]")) {
    if (row.classList.toggle("open", row.dataset.name === name)) {
      const detail = createElement("tr", { id: "detail" });
      row.after(detail);
      renderDetail(name, detail.appendChild(createElement("td", { colSpan: row.cells.length })));
    }
  }
}
