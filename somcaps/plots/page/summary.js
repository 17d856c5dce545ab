// What sets each cluster apart, and the figures of the selected rows beside those of the whole table.

import {shade, swatch} from "colours";
import {ALL, CELLS, clusterNames, counted, data, figure, groupName, percent} from "data";
import {byId, make} from "dom";

// The three columns whose means are furthest from the table's, if by a quarter of a standard deviation.
function traits(group) {
  const apart = ({values, spread}) =>
    spread && values[group] !== null ? (values[group] - values[ALL]) / spread : 0;
  const layers = data.layers.columns.filter(layer => Math.abs(apart(layer)) >= 0.25);
  return layers.sort((a, b) => Math.abs(apart(b)) - Math.abs(apart(a))).slice(0, 3).map(layer => {
    const figures = `: mean ${figure(layer, group)}, against ${figure(layer, ALL)} overall`;
    return make("li", [apart(layer) > 0 ? "High " : "Low ", make("b", [layer.name]), figures]);
  });
}

export function startClusters(view, select) {
  byId("summary").hidden = clusterNames.length === 0;
  clusterNames.forEach((name, at) => {
    const group = CELLS + at, size = data.sizes[group], found = traits(group);
    const text = `${name}: ${counted(size)} (${percent(size / data.sizes[ALL])})`;
    const button = make("button", [swatch(shade(at)), text]);
    button.onclick = () => select(group === view.group ? ALL : group);
    if (size && !found.length) found.push(make("li", ["No column stands out."]));
    byId("clusters").append(button, make("ul", found));
  });
}

export function showSummary(group) {
  const buttons = byId("clusters").querySelectorAll("button");
  buttons.forEach((button, at) => button.setAttribute("aria-pressed", group === CELLS + at));
  const groups = group === ALL ? [ALL] : [group, ALL];
  const line = (tag, texts) => make("tr", texts.map(text => make(tag, [text])));
  const head = line("th", ["Column", "Figure", ...groups.map(each => each === ALL ? "Overall" : "Selected")]);
  const lines = [...data.layers.details, ...data.layers.columns].map(layer =>
    line("td", [layer.name, layer.kind, ...groups.map(each => figure(layer, each))]));
  byId("selected").textContent = `${groupName(group)}: ${counted(data.sizes[group])}`;
  byId("profile").replaceChildren(make("table", [head, ...lines]));
}
