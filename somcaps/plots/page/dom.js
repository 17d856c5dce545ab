// Strings become text nodes, so nothing in the data is ever read as markup.

const maker = namespace => (tag, children = [], attributes = {}) => {
  const element = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
};

export const make = maker("http://www.w3.org/1999/xhtml"), draw = maker("http://www.w3.org/2000/svg");
export const byId = id => document.getElementById(id);
