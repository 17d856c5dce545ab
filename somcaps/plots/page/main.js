// The page shows one view: a colouring, a selected group, a search and a zoom. Every control changes it.

import {showColours} from "colours";
import {ALL, CELLS, counted, data, groupName, holds, sampled, source} from "data";
import {byId, make} from "dom";
import {describe, showMap, startMap} from "map";
import {table} from "rows";
import {search} from "search";
import {showSummary, startClusters} from "summary";

const MENU = {map: "The map", details: "Details", columns: "Columns", smoothed: "Columns, smoothed"};
const layers = Object.values(data.layers).flat(), controls = byId("controls"), view = {};
const cellOf = row => row[data.cellColumn];
const listed = rows => counted(rows.length, sampled ? "sampled row" : "row");
let found, typing;

function update(change) {
  const {colour, group, zoom} = Object.assign(view, change);
  const layer = layers[colour], query = view.query.trim();
  for (const control of controls.elements) control.value = view[control.name];
  if ("query" in change) found = search(query);
  if ("group" in change) {
    const rows = found.filter(row => holds(group, cellOf(row)));
    const scope = (group === ALL ? "" : ` in ${groupName(group)}`) + (query && ` with “${query}”`);
    byId("listed").textContent = listed(rows) + scope;
    table.clear().rows.add(rows).draw();
    showSummary(group);
  }
  const lit = query ? new Set(found.map(cellOf)) : null;
  showMap(layer, showColours(layer), group, lit);
  byId("clusters").classList.toggle("coloured", layer.kind === "cluster");
  byId("map").style.setProperty("--zoom", zoom);
  let status = "Click a cell, or go to the map and use the arrow keys.";
  if (lit) status = `Found ${listed(found)} in ${counted(lit.size, "cell")}.`;
  byId("status").textContent = group < CELLS ? describe(layer, group) : status;
  history.replaceState({[source.length]: view}, "");  // for Back and a reload, unless the file has changed
}

byId("notice").textContent = [
  sampled && `The list below is a random sample: ${data.rows.length.toLocaleString("en")} of the `
    + `${counted(data.sizes[ALL])}. The search and the downloads cover only that sample, `
    + "while the colours, counts and means cover every row.",
  data.omitted && `The ${data.omitted} unnamed columns are left out of the list, to make room for more rows.`,
].filter(Boolean).join(" ");

for (const [part, label] of Object.entries(MENU)) {
  const suffix = part === "smoothed" ? ", smoothed" : "";
  const options = data.layers[part].map(layer => new Option(layer.name + suffix, layers.indexOf(layer)));
  if (options.length) controls.colour.append(make("optgroup", options, {label}));
}
controls.colour.onchange = controls.zoom.oninput = ({target}) => update({[target.name]: target.value});
controls.query.oninput = ({target}) => {
  view.query = target.value;
  clearTimeout(typing);
  typing = setTimeout(() => update({query: view.query, group: ALL}), 200);
};
byId("clear").onclick = () => update({query: "", group: ALL});
startMap(view, group => update({group}));
startClusters(view, group => update({group}));
const colour = data.clusters.length ? 0 : Math.min(data.layers.map.length, layers.length - 1);
update(history.state?.[source.length] ?? {colour, group: ALL, query: "", zoom: 1});
