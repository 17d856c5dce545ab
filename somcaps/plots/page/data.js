// What Python wrote into the page, and how its values are put into words.

async function unpacked(part) {
  if (typeof part !== "string") return part;
  const {body} = await fetch("data:;base64," + part);
  return new Response(body.pipeThrough(new DecompressionStream("deflate"))).json();
}

export const source = document.getElementById("data").textContent, data = JSON.parse(source);
data.layers = await unpacked(data.layers);
data.rows = await unpacked(data.rows);

// Groups are numbered: the cells, then the clusters, then the whole table.
export const CELLS = data.corners.length, ALL = data.sizes.length - 1;
export const sampled = data.rows.length < data.sizes[ALL];
export const clusterNames = data.clusters.map((name, at) => name === String(at) ? `Cluster ${at}` : name);
export const groupName = group =>
  group < CELLS ? `Cell ${group}` : group < ALL ? clusterNames[group - CELLS] : "The whole table";
export const holds = (group, cell) => [cell, CELLS + data.cellClusters[cell], ALL].includes(group);

if (clusterNames.length) {
  const values = data.cellClusters.map(at => clusterNames[at]);
  data.layers.map.unshift({name: "cluster", kind: "cluster", values, order: clusterNames});
}

export const counted = (n, thing = "row") => `${n.toLocaleString("en")} ${thing}${n === 1 ? "" : "s"}`;
export const percent = new Intl.NumberFormat("en", {style: "percent", maximumSignificantDigits: 3}).format;

export function figure({values, shares}, group) {
  return values[group] === null ? "no value" : values[group] + (shares ? ` (${percent(shares[group])})` : "");
}

// A computed number, unlike one that somebody wrote, is shown to seven digits.
export function shown(value) {
  const text = String(value ?? "");
  if (typeof value !== "number" || Number.isInteger(value) || text.length < 16) return text;
  return Math.abs(value) < 1e6 ? String(Number(value.toPrecision(7))) : value.toFixed(1);
}

const collator = new Intl.Collator("en", {numeric: true});
export const compare = (a, b) => a - b || collator.compare(a, b);
