// The user's source, beside the loops. Choosing a line of either marks the lines of the other.

class OriginPane {
  constructor(app) {
    this.app = app;
    /** What the user has chosen with the button, if anything. */
    this.isWanted = null;
    this.element = html("div.origin", { hidden: true });
  }

  get isShown() {
    const { lines, hidesLoops } = this.app.view.source;
    return lines.length > 0 && (this.isWanted ?? hidesLoops);
  }

  toggle() {
    const turn = () => {
      this.isWanted = !this.isShown;
      this.app.code.draw();
      this.app.code.element.focus({ preventScroll: true });
    };
    return this.app.view.source.lines.length > 0 &&
      button("link", this.isShown ? "hide source" : "show source", turn, { title: "Your function, beside its loops" });
  }

  /** Whether a loop or block stands for the same line as the chosen one. */
  marks(place) {
    const { view: { source: { rows } }, selected } = this.app;
    return this.isShown && place in rows && rows[place] === rows[selected];
  }

  draw() {
    const { app } = this;
    this.element.hidden = !this.isShown;
    if (!this.isShown) return fill(this.element);
    const { places, source: { lines, rows } } = app.view;
    const inside = new Set([...app.code.within(app.selected)].map((place) => rows[place]));
    const byRow = Map.groupBy(app.code.outline().map((line) => line.place).filter((place) => place in rows), (place) => rows[place]);
    const row = (line, n) => {
      const own = byRow.get(n) ?? [];
      const blocks = [...new Set(own.filter((place) => places[place].type === "block"))];
      const attributes = own.length > 0 && { role: "option", "aria-selected": String(n === rows[app.selected]), onclick: () => app.select(blocks.at(-1) ?? own[0]) };
      return html(`div.line.wide.${inside.has(n) ? "kin" : ""}`, { "data-line": line.number, ...attributes },
        html("span.statement", {}, html("span.sign", {}, String(line.number)), codeText(line)),
        Object.assign(html("span.share"), { blocks }));
    };
    fill(this.element, html("div.lines.timed", { role: "listbox", "aria-label": "Your source" }, html("div.heading", {}, html("span", {}, "Source"), html("span")), lines.map(row)));
    reveal(this.element, this.element.querySelector('[aria-selected="true"]') ?? this.element.querySelector(".lwx-kin"));
  }

  shade(shares) {
    for (const cell of this.element.querySelectorAll(".lwx-share")) {
      const known = cell.blocks.filter((place) => place in shares);
      showShare(cell, known.length ? known.reduce((total, place) => total + shares[place], 0) : null);
    }
  }
}
