// The lattice, on which the mouse or the arrow keys select a cell.

import {ALL, CELLS, counted, data, figure, groupName, holds} from "data";
import {byId, draw} from "dom";

const map = byId("map"), outline = draw("polygon", [], {id: "outline"});
const cells = data.corners.map((points, cell) =>
  draw("polygon", [draw("title")], {points, id: `cell-${cell}`, role: "option"}));

export function describe(layer, cell) {
  const kind = ["mean", "commonest", "smoothed"].includes(layer.kind) ? `${layer.kind} ` : "";
  return `${groupName(cell)} (${counted(data.sizes[cell])}), ${kind}${layer.name}: ${figure(layer, cell)}`;
}

export function startMap(view, select) {
  const borders = draw("path", [], {d: data.borders.map(side => `M${side}`).join("")});
  map.append(...cells, borders, borders.cloneNode(), outline);  // a dark line on a white one
  map.setAttribute("viewBox", data.frame);
  cells.forEach((polygon, cell) => polygon.onclick = () => select(cell === view.group ? ALL : cell));
  map.onkeydown = event => {
    if (event.key === "Escape") select(ALL);
    const step = {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -data.width, ArrowDown: data.width}[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    const cell = view.group < CELLS ? view.group + step : cells.findIndex((_, at) => holds(view.group, at));
    if (cells[cell]) select(cell);
    cells[cell]?.scrollIntoView({block: "nearest", inline: "nearest"});
  };
}

// `lit` is the set of cells that a search has found, or null.
export function showMap(layer, colours, group, lit) {
  cells.forEach((polygon, cell) => {
    polygon.style.fill = colours[cell];
    polygon.firstChild.textContent = describe(layer, cell);
    polygon.classList.toggle("dim", lit?.has(cell) === false || (group >= CELLS && !holds(group, cell)));
  });
  outline.setAttribute("points", data.corners[group] ?? "");
  map.setAttribute("aria-activedescendant", cells[group]?.id ?? "");
}
