// Making elements, and formatting numbers. Text always goes in as text, never as markup.
// The files in this folder are joined into one module, so they share their top-level names.

function configured(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** Replace an element's children. Lists are flattened, and what is false or missing is left out. */
function fill(element, ...children) {
  const kept = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  element.replaceChildren(...kept);
  return element;
}

/** An element from "tag.class.class". Each class gets the prefix that keeps it ours. */
function html(description, attributes, ...children) {
  const [tag, ...classes] = description.split(".");
  return configured(named(document.createElement(tag), classes), attributes, children);
}

function svg(description, attributes, ...children) {
  const [tag, ...classes] = description.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return configured(named(element, classes), attributes, children);
}

function named(element, classes) {
  element.classList.add(...classes.filter(Boolean).map((name) => `lwx-${name}`));
  return element;
}

function button(description, label, onclick, attributes = {}) {
  return html(`button.${description}`, { type: "button", onclick, ...attributes }, label);
}

/** A drop-down of [value, label] pairs. */
function dropDown(label, pairs, value, changed) {
  const options = pairs.map(([, text]) => html("option", {}, text));
  const onchange = () => changed(pairs[select.selectedIndex][0]);
  const select = html("select", { "aria-label": label, "data-key": label, onchange }, options);
  select.selectedIndex = pairs.findIndex(([each]) => each === value);
  return select;
}

/** Redraw a part, and keep the keyboard's focus on the control with the same `data-key`. */
function keepingFocus(part, draw) {
  const focused = part.getRootNode().activeElement;
  const key = part.contains(focused) ? focused.dataset.key : null;
  draw();
  if (key && !focused.isConnected) {
    const again = [...part.querySelectorAll("[data-key]")].find((x) => x.dataset.key === key);
    (again ?? part.closest(".lwx-root")?.querySelector(".lwx-code"))?.focus({ preventScroll: true });
  }
}

/** Scroll `pane`, and nothing around it, until `element` shows. */
function reveal(pane, element, margin = 24) {
  if (!element) return;
  const [outer, inner] = [pane.getBoundingClientRect(), element.getBoundingClientRect()];
  if (inner.top < outer.top + margin) pane.scrollTop -= outer.top + margin - inner.top;
  else if (inner.bottom > outer.bottom) pane.scrollTop += inner.bottom - outer.bottom + 8;
}

function tokenSpans(tokens) {
  return tokens.map(([role, text]) => (role ? html(`span.${role}`, {}, text) : text));
}

function codeBlock(lines) {
  return html("pre.source", {}, lines.map((tokens) => [tokenSpans(tokens), "\n"]));
}

function notice(text, kind = "") {
  return html(`div.notice.${kind}`, {}, text);
}

function copyButton(text) {
  const copy = button("button.copy", "Copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard, so select the text for the user.
      getSelection().selectAllChildren(copy.closest(".lwx-panel").querySelector("pre"));
      copy.textContent = "Selected: press Ctrl+C";
    }
  });
  return copy;
}

function formatNumber(value) {
  return Number(value.toPrecision(3)).toLocaleString("en-US", { maximumFractionDigits: 6 });
}

function inUnits(value, units, base) {
  let position = 0;
  for (; value >= base * 0.9995 && position < units.length - 1; position++) value /= base;
  return `${formatNumber(value)} ${units[position]}`;
}

const formatSeconds = (seconds) => inUnits(seconds * 1e9, ["ns", "µs", "ms", "s"], 1000);
const formatBytes = (bytes) => inUnits(bytes, ["B", "KiB", "MiB", "GiB", "TiB"], 1024);
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);
const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const range = (count) => Array.from({ length: count }, (_, n) => n);
const product = (numbers) => numbers.reduce((total, each) => total * each, 1);
