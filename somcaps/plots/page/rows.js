// The table of rows. DataTables pages it, sorts it, and saves it as CSV.

import {jQuery} from "datatables";
import {ALL, compare, data, sampled, shown} from "data";
import {byId, make} from "dom";

const DataTable = jQuery.fn.dataTable;
const asText = text => make("div", [text], {class: "value"}).outerHTML;
// A spreadsheet would run text that starts like a formula. Very long integers arrive as text too.
const harmless = value =>
  typeof value === "string" && /^(?!-\d+$)\s*[=+@\t\r-]/.test(value) ? `'${value}` : value;
const gapsLast = sign => (a, b) =>
  a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b);
DataTable.type("value", "order", {asc: gapsLast(1), desc: gapsLast(-1)});

const columns = data.header.map((name, at) => ({
  title: asText(name),
  data: (row, purpose) => purpose === "display" ? asText(shown(row[at])) : row[at],
}));

// Reading whole rows is many times as fast as DataTables' own way, which is cell by cell.
function fill(file) {
  const note = sampled ? [`from a sample of ${data.rows.length} of ${data.sizes[ALL]} rows`] : [];
  const header = sampled ? [...data.header, "sampled"] : data.header;
  file.headerStructure = [header.map(name => ({title: harmless(name)}))];
  file.body = table.rows({order: "applied"}).data().toArray().map(row => [...row.map(harmless), ...note]);
}

const download = {
  extend: "csvHtml5",
  text: "Download these rows as CSV",
  filename: () => byId("listed").textContent.replace(/[^\p{L}\p{N},]+/gu, "-").slice(0, 60),
  bom: true,
  exportOptions: {rows: () => false, customizeData: fill},
};

export const table = new DataTable("#rows", {
  columns,
  columnDefs: [{targets: "_all", type: "value"}],
  order: [],
  searching: false,
  autoWidth: false,
  layout: {topStart: {buttons: [download]}, topEnd: "pageLength"},
  language: {emptyTable: "No rows", entries: {_: "rows", 1: "row"}},
});
