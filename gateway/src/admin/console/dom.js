// Builds the page from nodes. A string always becomes a text node, and never markup.

/** @typedef {Node | string} Content */

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 */
export function find(selector, type) {
  const found = document.querySelector(selector);
  if (found instanceof type) return found;
  throw new Error(`the page lacks ${selector}`);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {Content[]} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** @param {Content[]} content */
export const cell = (...content) => element("td", "", ...content);
/** @param {Content[]} content */
export const numberCell = (...content) => element("td", "number", ...content);
/** @param {Content[]} content */
export const proseCell = (...content) => element("td", "prose", ...content);
/** @param {string} text */
export const muted = (text) => element("span", "muted", text);

/**
 * Spells out marks that change the direction of writing, with which one name could pass for another.
 * @param {string} name
 */
export function isolated(name) {
  const spelled = name.replace(/\p{Bidi_Control}/gu, (mark) => `\\u{${mark.charCodeAt(0).toString(16)}}`);
  return element("bdi", "", spelled);
}

/**
 * A bar and its percentage.
 * @param {number} share
 * @param {string} label
 */
export function gauge(share, label) {
  const meter = element("meter", share >= 1 ? "bad" : share >= 0.8 ? "warning" : "");
  meter.value = share;
  meter.ariaLabel = label;
  return [meter, `${Math.floor(share * 100)}%`];
}

/**
 * Leaves the same text alone, or screen readers would announce it again.
 * @param {Element} target
 * @param {string} text
 */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/**
 * Replaces only the rows that differ, so that a selected pid stays selected until it is copied.
 * @param {string} selector of a table's body
 * @param {HTMLTableCellElement[][]} rows
 * @param {string} [whenEmpty]
 */
export function fillTable(selector, rows, whenEmpty = "") {
  const body = find(selector, HTMLTableSectionElement);
  const headings = [...(body.closest("table")?.rows[0].cells ?? [])].map(({ textContent }) => textContent.trim());
  const placeholder = cell(muted(whenEmpty));
  placeholder.colSpan = headings.length;
  // On a narrow screen each cell shows its own heading.
  rows.forEach((cells) => cells.forEach(({ dataset }, column) => (dataset.heading = headings[column])));
  const wanted = (rows.length ? rows : [[placeholder]]).map((cells) => element("tr", "", ...cells));
  wanted.forEach((row, index) => {
    const shown = body.rows.item(index);
    if (!shown) body.append(row);
    else if (!shown.isEqualNode(row)) shown.replaceWith(row);
  });
  while (body.rows.length > wanted.length) body.deleteRow(-1);
}
