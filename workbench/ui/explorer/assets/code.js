// The loop nest, which folds: each loop with its strides and working set; a step's preview; a refusal's place.

const SIGNS = { added: "+", removed: "−" };
/** A kernel of several nests starts folded if it has more lines than this. */
const LONG_KERNEL = 40;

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
  if (bytes === null) return html("span.set.facts", { title: `The data decide how long ${loop.name} runs.` }, "?");
  const fit = capacities[level]
    ? `That fits this machine's ${level} (${formatBytes(capacities[level])}).`
    : level && "That fits no cache of this machine.";
  const title = `One whole run of ${loop.name} touches about ${formatBytes(bytes)}. ${fit}`;
  const badge = level && html(`b.level.level-${level}`, {}, level.replace("isters", "s"));
  return html("span.set.facts", { title }, formatBytes(bytes), badge);
}

function codeText(line, depth = line.depth) {
  return html("span.text", { style: `--depth: ${depth}` }, tokenSpans(line.tokens));
}

/** Write a line's share of the time in its cell, and shade the line by it. */
function showShare(cell, share) {
  cell.textContent = share == null ? "" : percent(share);
  cell.parentElement.style.setProperty("--share", share ?? 0);
}

class CodePane {
  constructor(app) {
    this.app = app;
    /** Whether the user has folded or unfolded a loop, by its id. */
    this.isFolded = new Map();
    this.element = html("div.code", {
      tabindex: 0,
      role: "listbox",
      "aria-label": "Loops and blocks. The arrow keys choose one.",
    });
  }

  /** Each line of the kernel with the loops around it; and for a loop, with the blocks inside. */
  outline() {
    const { view } = this.app;
    if (this.outlined?.view === view) return this.outlined.lines;
    const around = [];
    const lines = view.lines.map((given) => {
      while (around.at(-1)?.depth >= given.depth) around.pop();
      const place = view.places[given.place];
      const line = { ...given, around: [...around], blocks: place?.type === "loop" ? new Set() : null };
      if (line.blocks) around.push(line);
      else if (place) for (const loop of around) loop.blocks.add(place.name);
      return line;
    });
    const nests = lines.filter((line) => line.blocks && !line.around.length);
    if (this.outlined?.view.kernel !== view.kernel && lines.length > LONG_KERNEL && nests.length > 2) {
      for (const { place } of nests) this.isFolded.set(place, this.isFolded.get(place) ?? true);
    }
    this.outlined = { view, lines };
    return lines;
  }

  shownLines() {
    return this.outline().filter((line) => !line.around.some((loop) => this.isFolded.get(loop.place)));
  }

  /** Folding what is not an open loop folds the loop around it. */
  fold(place, isFolded) {
    const { app } = this;
    const line = this.outline().find((each) => each.place === place && place != null);
    const loop = line?.blocks && !(isFolded && this.isFolded.get(place)) ? line : isFolded && line?.around.at(-1);
    if (!loop) return;
    this.isFolded.set(loop.place, isFolded);
    const isHidden = app.selected != null && !this.shownLines().some((each) => each.place === app.selected);
    if (isHidden) app.select(loop.place);
    else this.draw();
  }

  foldAll(isFolding) {
    const loops = this.outline().filter((line) => line.blocks);
    for (const { place, around } of loops) this.isFolded.set(place, isFolding && !around.length);
    if (isFolding) this.app.select(null);
    else this.draw();
  }

  draw() {
    const { view, outcome, draft, selected } = this.app;
    const wantedPlaces = [selected, ...(outcome?.refusal?.places ?? [])];
    for (const { place, around } of this.outline()) {
      if (place != null && wantedPlaces.includes(place)) for (const loop of around) this.isFolded.set(loop.place, false);
    }
    const hasFolds = this.outline().some((line) => line.blocks && this.isFolded.get(line.place));
    const hasOpenNests = this.outline().some((line) => line.blocks && !line.around.length && !this.isFolded.get(line.place));
    const folding = [hasOpenNests && button("link", "fold all", () => this.foldAll(true)), hasFolds && button("link", "unfold all", () => this.foldAll(false))];
    const rows = outcome?.diff ? this.preview(outcome.diff) : this.listing(outcome?.refusal);
    const heading = outcome?.diff
      ? html("div.heading.previewing", {}, html("span", {}, `Preview${draft.idea ? ":" : " of"} ${draft.form.name}`),
          html("span.keys", {}, html("kbd", {}, "Enter"), " applies ", html("kbd", {}, "Esc"), " cancels"))
      : html("div.heading", {}, html("span", {}, "Loops ", folding, this.app.origin.toggle()),
          html("span.facts", {}, "Strides"), html("span.facts", {}, "Working set"),
          isProfiled(view) && html("span", { title: "The measured share of the time. A loop's includes all that is inside it." }, "Time"));
    fill(this.element, html(`div.lines.${isProfiled(view) && !outcome?.diff ? "timed" : ""}`, { "data-node": view.node }, heading, rows));
    this.app.origin.draw();
    this.shade();
    const wanted = [".lwx-refusal", ".lwx-added", '[aria-selected="true"]'];
    reveal(this.element, wanted.map((each) => this.element.querySelector(each)).find(Boolean));
    const chosen = this.element.querySelector('[aria-selected="true"]');
    if (chosen) chosen.id = `${this.app.link.prefix}-chosen`;
    this.element.setAttribute("aria-activedescendant", chosen?.id ?? "");
  }

  /** In place, since a profile comes at any moment, and must not undo the user's scrolling. */
  shade() {
    const shares = this.app.findings.profile?.shares ?? {};
    for (const cell of this.element.querySelectorAll(".lwx-share")) showShare(cell, shares[cell.dataset.place]);
    this.app.origin.shade(shares);
  }

  /** A place, and all that are inside it. */
  within(place) {
    const lines = this.outline().filter((line) => line.place === place || line.around.some((loop) => loop.place === place));
    return new Set(place == null ? [] : lines.map((line) => line.place));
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
    const isFolded = line.blocks && this.isFolded.get(line.place);
    const onclick = (event) => {
      event.stopPropagation();
      this.fold(line.place, !isFolded);
    };
    const sign = line.blocks
      ? html(`span.sign.fold.${isFolded ? "folded" : ""}`, { onclick, title: isFolded ? "Unfold (→)" : "Fold (←)" })
      : html("span.sign", {}, SIGNS[line.change] ?? "");
    const text = codeText(line);
    if (isFolded) text.append(html("span.inside", {}, [...line.blocks].join(", ")));
    return html(`div.line.${state}`, attributes, html("span.statement", {}, sign, text), extras);
  }

  listing(refusal) {
    const { view } = this.app;
    const isMarked = (line) => refusal?.places.includes(line.place);
    const lines = this.shownLines();
    // A block's init has a line of its own. The time goes on the last, which is its store.
    const lastLines = new Map(lines.map((line) => [line.place, line]));
    const rows = lines.map((line) => {
      const place = view.places[line.place];
      const state = isMarked(line) ? "marked" : this.app.origin.marks(line.place) ? "kin" : view.created.includes(line.place) ? "fresh" : "";
      const share = place && lastLines.get(line.place) === line && isProfiled(view) && html("span.share", { "data-place": line.place });
      if (place?.type !== "loop") return this.row(line, `wide.${state}`, share);
      // Where there are many buffers, the room goes to those that the loop moves through.
      const shown = place.buffers.filter((each) => each.stride !== 0 || place.buffers.length <= 4);
      const strides = html("span.strides.facts", {}, shown.map(strideChip));
      return this.row(line, state, strides, workingSet(place, view.capacities), share);
    });
    if (refusal) {
      const last = lines.findLastIndex(isMarked);
      rows.splice(last < 0 ? rows.length : last + 1, 0, this.refusal(refusal, last < 0));
    }
    return rows;
  }

  refusal({ summary, hint, location, isCertain, isDrawable, remedy }, isElsewhere) {
    return html("div.refusal", { role: "alert" },
      html("strong", {}, summary),
      isElsewhere && location && html("pre", {}, location),
      !isCertain && html("div", {}, "It may be harmless, but that could not be proved."),
      hint && html("div", {}, hint),
      isDrawable && button("button", "Show me why", () => this.app.tabs.open("Order")),
      remedy && html("div.remedy", {}, html("b", {}, "A way round: "), remedy.hint ?? [remedy.title, " ", button("button", "Preview", () => this.app.openIdea(remedy))]));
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
