// The colours of a layer, and the legend that explains them.

import {CELLS, compare, data} from "data";
import {byId, make} from "dom";

const GAP = "#e3e3e3", VIRIDIS = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];
const MEANINGS = {
  cluster: () => "which cluster each cell is in",
  count: () => "how many rows each cell holds",
  distance: () => "how much each cell differs from its neighbours; bright ridges lie between groups",
  mean: name => `the mean of “${name}” in each cell's rows`,
  commonest: name => `the commonest value of “${name}” in each cell's rows`,
  smoothed: name => `the map's own value of “${name}”, fitted to the rows in and around each cell`,
};

export const shade = at => `oklch(${[68, 80, 58][at % 3]}% 0.13 ${(250 + 137.5 * at) % 360})`;
export const swatch = colour => make("i", [], {class: "swatch", style: `background: ${colour}`});
const key = (colour, text) => make("span", [swatch(colour), text]);

function blend(share) {
  const place = share * (VIRIDIS.length - 1), at = Math.min(Math.floor(place), VIRIDIS.length - 2);
  return `color-mix(in srgb, ${VIRIDIS[at]}, ${VIRIDIS[at + 1]} ${100 * (place - at)}%)`;
}

// Show the layer's legend, and return the colour of each cell.
export function showColours(layer) {
  const values = layer.values.slice(0, CELLS);
  const known = layer.order ?? [...new Set(values)].filter(value => value !== null).sort(compare);
  const [low, high] = [known[0], known.at(-1)], ramp = typeof low === "number" && low < high;
  const bar = make("i", [], {class: "ramp", style: `background: linear-gradient(to right, ${VIRIDIS})`});
  const keys = ramp
    ? [make("span", [low]), bar, make("span", [high])]
    : known.map((text, at) => key(shade(at), text));
  const blank = values.some((value, cell) => value === null && data.sizes[cell] > 0);
  if (values.includes(null)) keys.push(key(GAP, blank ? "no value" : "no rows"));
  byId("legend").replaceChildren(...keys);
  byId("meaning").textContent = `The colours show ${MEANINGS[layer.kind](layer.name)}.`;
  const colour = value => ramp ? blend((value - low) / (high - low)) : shade(known.indexOf(value));
  return values.map(value => value === null ? GAP : colour(value));
}
