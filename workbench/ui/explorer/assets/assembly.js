// The Assembly tab: each instruction knows its line of the loops, and choosing either marks the other.

function assemblyListing(app, { sections, summaries }) {
  const onclick = ({ target }) => {
    const place = target.closest("[data-place]")?.dataset.place;
    // Dragging over the text, to copy it, chooses nothing.
    if (!place || !getSelection().isCollapsed) return;
    caption.dataset.chosen = place;
    app.select(Number(place));
  };
  const instruction = (tokens, [place, isSpill, share]) => html(`span.instruction.${isSpill ? "spill" : ""}`,
    { "data-place": place in app.view.places && place, "data-share": share >= 0.005 ? percent(share) : "" }, tokenSpans(tokens), "\n");
  const caption = Object.assign(html("div.owned"), { summaries });
  return [caption, sections.map(({ title, lines, notes }) =>
    [html("h5", {}, title), html("pre.source", { onclick }, lines.map((tokens, n) => instruction(tokens, notes[n])))])];
}

/** Mark the instructions of the chosen loop or block, and scroll to them unless one was clicked. */
function markAssembly(app, panel) {
  const caption = panel.querySelector(".lwx-owned");
  const chosen = String(app.selected);
  if (!caption || caption.dataset.marked === chosen) return;
  const [place, inside] = [app.view.places[chosen], app.code.within(app.selected)];
  const marked = [...panel.querySelectorAll("[data-place]")].filter((each) => each.classList.toggle("lwx-chosen", inside.has(Number(each.dataset.place))));
  fill(caption, place
    ? [html("b", {}, `${place.type} ${place.name}: `), caption.summaries[chosen] ?? "no instructions of its own"]
    : html("span.muted", {}, "Click an instruction to find its line, or a line to find its instructions."));
  if (marked.length && caption.dataset.chosen !== chosen) {
    reveal(panel, marked[Math.min(8, marked.length - 1)]);
    reveal(panel, marked[0], 40);
  }
  caption.dataset.marked = caption.dataset.chosen = chosen;
}
