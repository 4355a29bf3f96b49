// The live explorer: an `App` that can take steps, in a notebook.

function ago(seconds) {
  const minutes = Math.round((Date.now() / 1000 - seconds) / 60);
  const words = new Intl.RelativeTimeFormat("en");
  if (minutes < 1) return "just now";
  if (minutes < 90) return words.format(-minutes, "minute");
  return minutes < 2160 ? words.format(-Math.round(minutes / 60), "hour") : words.format(-Math.round(minutes / 1440), "day");
}

const offerText = ({ steps, sizes, changed, isOfThisCell, isOfThisProgram }) => [
  `${counted(steps, "step")}${sizes && ` at ${sizes}`}`, ago(changed), !isOfThisCell && "in another cell", !isOfThisProgram && "before the kernel was edited",
].filter(Boolean).join(", ");

class LiveApp extends App {
  tools() {
    const { kernel, isExact, canUndo, canRedo } = { ...this.view, ...this.ends };
    return [
      tool("button", "Undo", () => this.command("undo"), { "aria-disabled": String(!canUndo), title: "Undo (Z)" }),
      tool("button", "Redo", () => this.command("redo"), { "aria-disabled": String(!canRedo), title: "Redo (Y)" }),
      tool("toggle", "Blocks", () => this.command("show", { kernel, is_exact: !isExact }),
        { "aria-pressed": String(isExact), title: "Show the iterators, bindings and guards of each changed block" }),
    ];
  }

  /** Code, as for a dashboard's best trial, may ask for the explanation. */
  draw() {
    super.draw();
    const { explained } = this.view;
    if (explained > (this.explained ?? 0)) this.tabs.open("Explain");
    this.explained = Math.max(explained, this.explained ?? 0);
  }

  lastTools() {
    const { isPaused } = this.timings;
    return [
      this.isTimed && tool("toggle", "Timing", () => this.command("pause", { is_paused: !isPaused }),
        { "aria-pressed": String(!isPaused), title: "Build, check and time each step in the background" }),
      this.view.coach !== "off" && tool("button", this.view.coach === "hints" ? "Hint" : "Suggest", () => this.suggest(),
        { title: "Try some next steps in the background (N)" }),
      tool("button.primary", "Tune", () => this.tune(), { title: "Search on from this schedule" }),
    ];
  }

  historyTools() {
    return [
      tool("button", "Write to notebook", () => this.write(), { title: "Put this schedule in a cell, so that Run All gives it again" }),
      tool("button", "Save as page", () => this.savePage(), { title: "Write the whole history as one HTML file, to share" }),
    ];
  }

  /** Earlier work to take back, and anything that keeps this work from being saved. */
  banners() {
    const { offers: [first, ...older], problem } = this.view;
    const restore = (name) => this.command("restore", { name });
    const dismiss = () => {
      this.isOfferDismissed = true;
      this.draw();
    };
    return [
      problem && notice(problem, "bad"),
      first && !this.isOfferDismissed && html("div.offer", {},
        html("span", {}, html("b", {}, "Earlier work: "), offerText(first)),
        tool("button.primary", "Restore", () => restore(first.name), { title: "Bring back those steps and their branches. The present ones stay." }),
        older.length > 0 && dropDown("Other earlier work", [[null, `${older.length} more…`], ...older.map((x) => [x.name, offerText(x)])], null, restore),
        button("small", "×", dismiss, { "aria-label": "Hide this offer", title: "Hide this offer. It comes again when the cell is run." })),
    ];
  }

  write() {
    const isWritten = writeCell(this.model, this.element) !== null;
    if (!isWritten) this.tabs.open("Python");
    this.say(notice(isWritten ? "The schedule is now in a cell below." : "This notebook lets no widget add a cell. Copy the code from the Python tab."));
  }

  async savePage() {
    this.say(notice("Timing the steps and drawing their pictures…"));
    const { result, error } = await this.link.ask("page");
    if (error) return this.say(notice(error, "bad"));
    const href = URL.createObjectURL(new Blob([result.text], { type: "text/html" }));
    this.say(notice([`Saved ${result.path}. `, html("a.link", { href, download: result.name }, "Download")]));
  }

  async tune() {
    if (document.fullscreenElement) this.toggleFullScreen();
    await this.command("tune");
    // The dashboard is a widget of its own, which comes after this one and takes a moment to draw.
    setTimeout(() => this.element.parentElement?.nextElementSibling?.scrollIntoView({ block: "nearest", behavior: "smooth" }), 500);
  }
}

function render({ model, el }) {
  const app = new LiveApp(model);
  el.append(html("style", {}, model.get("hiding_rule")));
  app.link.ask("watch", { change: 1 });
  const unmount = app.mount(el);
  const leave = joinNotebook(model, app.element, "Every step is saved. Run the cell again, and press Restore.");
  return () => {
    leave();
    unmount();
    // This fails if the kernel has gone already, and then its timings have too.
    app.link.ask("watch", { change: -1 }).catch(() => {});
  };
}

export default { render };
