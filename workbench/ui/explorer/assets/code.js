// The loop nest: each loop with its strides and working set; a step's preview; a refusal's place.

const SIGNS = { added: "+", removed: "−" };

function strideText({ stride, isRegular }) {
  return stride === null ? "?" : `${isRegular ? "" : "~"}${stride}`;
}

function strideChip(buffer) {
  const { name, stride } = buffer;
  const [kind, meaning] =
    stride === null ? ["far", `the data decide which element of ${name} comes next`]
    : stride === 0 ? ["still", `each iteration uses the same elements of ${name} again`]
    : Math.abs(stride) === 1 ? ["near", `consecutive iterations touch neighbours in ${name}`]
    : ["far", `each iteration moves ${stride} elements on in ${name}`];
  const title = `Stride ${strideText(buffer)}: ${meaning}.`;
  return html(`span.stride.${kind}`, { title }, html("i", {}, name), strideText(buffer));
}

function workingSet(loop, capacities) {
  const { level, bytes } = loop;
  const fit = capacities[level]
    ? `That fits this machine's ${level} (${formatBytes(capacities[level])}).`
    : level && "That fits no cache of this machine.";
  const title = `One whole run of ${loop.name} touches about ${formatBytes(bytes)}. ${fit}`;
  const badge = level && html(`b.level.level-${level}`, {}, level.replace("isters", "s"));
  return html("span.set", { title }, formatBytes(bytes), badge);
}

function codeText(line, depth = line.depth) {
  return html("span.text", { style: `--depth: ${depth}` }, tokenSpans(line.tokens));
}

class CodePane {
  constructor(app) {
    this.app = app;
    this.element = html("div.code", {
      tabindex: 0,
      role: "listbox",
      "aria-label": "Loops and blocks. The arrow keys choose one.",
    });
  }

  draw() {
    const { view, outcome, draft } = this.app;
    const rows = outcome?.diff ? this.preview(outcome.diff) : this.listing(outcome?.refusal);
    const heading = outcome?.diff
      ? html("div.heading.previewing", {}, html("span", {}, `Preview of ${draft.form.name}`),
          html("span.keys", {}, html("kbd", {}, "Enter"), " applies ", html("kbd", {}, "Esc"), " cancels"))
      : html("div.heading", {}, html("span", {}, "Loops"), html("span", {}, "Strides"),
          html("span", {}, "Working set"));
    fill(this.element, html("div.lines", { "data-node": view.node }, heading, rows));
    const wanted = [".lwx-refusal", ".lwx-added", '[aria-selected="true"]'];
    reveal(this.element, wanted.map((each) => this.element.querySelector(each)).find(Boolean));
    const chosen = this.element.querySelector('[aria-selected="true"]');
    if (chosen) chosen.id = `${this.app.link.prefix}-chosen`;
    this.element.setAttribute("aria-activedescendant", chosen?.id ?? "");
  }

  row(line, state, ...extras) {
    const { app } = this;
    const place = app.view.places[line.place];
    const attributes = place && {
      role: "option",
      "aria-selected": String(line.place === app.selected && !line.change),
      [`data-${place.type}`]: place.uniqueName,
      onclick: () => app.select(line.place),
    };
    const sign = html("span.sign", {}, SIGNS[line.change] ?? "");
    return html(`div.line.${state}`, attributes, html("span.statement", {}, sign, codeText(line)), extras);
  }

  listing(refusal) {
    const { view } = this.app;
    const isMarked = (line) => refusal?.places.includes(line.place);
    const rows = view.lines.map((line) => {
      const place = view.places[line.place];
      const state = isMarked(line) ? "marked" : view.created.includes(line.place) ? "fresh" : "";
      if (place?.type !== "loop") return this.row(line, `wide.${state}`);
      // Where there are many buffers, the room goes to those that the loop moves through.
      const shown = place.buffers.filter((each) => each.stride !== 0 || place.buffers.length <= 4);
      const strides = html("span.strides", {}, shown.map(strideChip));
      return this.row(line, state, strides, workingSet(place, view.capacities));
    });
    if (refusal) {
      const last = view.lines.findLastIndex(isMarked);
      rows.splice(last < 0 ? rows.length : last + 1, 0, this.refusal(refusal, last < 0));
    }
    return rows;
  }

  refusal({ summary, hint, location, isCertain, isDrawable }, isElsewhere) {
    return html("div.refusal", { role: "alert" },
      html("strong", {}, summary),
      isElsewhere && location && html("pre", {}, location),
      !isCertain && html("div", {}, "It may be harmless, but that could not be proved."),
      hint && html("div", {}, hint),
      isDrawable && button("button", "Show me why", () => this.app.tabs.open("Order")));
  }

  preview(diff) {
    return diff.map((line) => this.row(line, `wide.${line.change}`));
  }
}

/** Two states side by side, from the lines of their diff. */
function sideBySide(diff, titles) {
  const pairs = [];
  let firstUnpaired = 0;
  for (const line of diff) {
    if (line.change === "same") firstUnpaired = pairs.push([line, line]);
    else if (line.change === "removed") pairs.push([line, null]);
    else (pairs[firstUnpaired++] ??= [null, null])[1] = line;
  }
  const side = (n) => html("div.side", {}, html("div.heading", {}, titles[n]),
    html("div.side-lines", {}, pairs.map(({ [n]: line }) =>
      html(`div.line.${line?.change ?? "gap"}`, {},
        line ? codeText(line, n ? line.depth : (line.oldDepth ?? line.depth)) : " "))));
  return html("div.sides", {}, side(0), side(1));
}
