// The tree of steps: the present line in full, and a row for each branch that leaves it.

function timeLabel(timing) {
  if (timing?.error) return html("span.time.bad", { title: timing.error }, "failed");
  if (!timing) return html("span.time");
  return html(`span.time.${timing.isRight === false ? "bad" : ""}`, {}, formatSeconds(timing.seconds));
}

const stepText = (step) => `${step.label} ${step.detail}`.trim();

class HistoryPane {
  constructor(app) {
    this.app = app;
    this.list = html("div.history-list");
    this.element = html("div.history", {}, html("div.heading", {}, "History"), this.list);
  }

  draw() {
    const { view } = this.app;
    const rows = view.history.map((step) => [
      step.branches.map((each) => this.row(each, "branch")),
      this.row(step, step.isAhead ? "ahead" : ""),
    ]);
    keepingFocus(this.list, () => fill(this.list, rows));
    this.revealCurrent();
  }

  /** Once for each step, so that a new timing does not undo the user's scrolling. */
  revealCurrent() {
    const { node } = this.app.view;
    if (this.revealed === node || !this.list.clientHeight) return;
    reveal(this.list, this.list.querySelector("[aria-current]"));
    this.revealed = node;
  }

  row(step, state) {
    const { app } = this;
    const isCurrent = step.id === app.view.node;
    const action = (symbol, label, onclick) => button("small", symbol, onclick,
      { title: label, "aria-label": label, "data-key": `${symbol} ${step.id}` });
    const words = [
      step.label, " ", html("span.muted", {}, step.detail),
      step.hasKnob && html("span.knob", {}, "knob"),
      step.more > 0 && html("span.muted", {}, ` and ${step.more} more`),
    ];
    return html(`div.past.${state}`, { "aria-current": isCurrent && "step" },
      html("span.dot", {}, state === "branch" ? "" : String(step.number)),
      button("jump", words, () => app.command("jump", { node: step.id }), {
        title: state === "branch" ? `Go to this branch: ${stepText(step)}` : stepText(step),
        "data-key": `jump ${step.id}`,
      }),
      html("span.row-actions", {},
        step.isEditable && !step.isAhead && action("edit", `Edit step ${step.number}`, () => app.edit(step)),
        !isCurrent && action("compare", `Compare with ${stepText(step)}`, () => app.compare(step))),
      timeLabel(app.timings.steps[step.id]));
  }
}
