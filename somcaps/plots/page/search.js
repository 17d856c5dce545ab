// Which rows hold a value.

import {data, shown} from "data";

let texts;

// Whole words and numbers come first, so "male" does not find "female", nor 17 find 3.17.
export function search(query) {
  if (!query) return data.rows;
  const values = row => row.filter((_, column) => column !== data.cellColumn);
  texts ??= data.rows.map(row => values(row).map(shown).join("\n"));
  const literal = query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), number = Number(query);
  const whole = new RegExp(`(?<![\\p{L}\\p{N}]|\\d\\.|^-)${literal}(?![\\p{L}\\p{N}]|\\.\\d)`, "imu");
  const equal = row => Number.isFinite(number) && values(row).includes(number);
  const found = data.rows.filter((row, at) => whole.test(texts[at]) || equal(row));
  const part = new RegExp(literal, "iu");
  return found.length ? found : data.rows.filter((_, at) => part.test(texts[at]));
}
