// Beside the code: the chosen loop or block, the steps that apply to it, and the open form.

/** The everyday steps, which come first, each with its key. */
const SHORTCUTS = { split: "s", reorder: "r", fuse: "f", tile: "t", parallel: "p", vectorize: "v", unroll: "u" };
const COMMON = [
  ...Object.keys(SHORTCUTS), "bind", "compute_at", "reverse_compute_at", "compute_inline",
  "reverse_compute_inline", "cache_read", "cache_write", "decompose_reduction", "rfactor",
  "transform_layout", "pack", "skew", "wavefront", "fission", "hoist", "merge_shifted", "split_at",
  "privatize", "private_bins", "online_softmax",
];

function table(heading, rows) {
  const row = (tag) => (cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("table.table", {}, row("th")(heading), rows.map(row("td")));
}

function placeFacts(place) {
  if (place.type === "loop") {
    return table(["Buffer", "Stride", "Touches", ""], place.buffers.map((each) =>
      [each.name, strideText(each), each.box ? each.box.join("×") || "1" : "?", each.box ? formatBytes(each.bytes) : ""]));
  }
  return [
    html("p.muted", {}, `Reads ${place.reads.join(", ") || "nothing"}; writes ${place.writes}.`),
    table(["Iterator", "Kind", "Extent", "Bound to"], place.iterators.map((each) =>
      [each.name, each.kind, String(each.extent ?? "?"), html("code", {}, each.binding)])),
  ];
}

class Inspector {
  constructor(app) {
    this.app = app;
    this.element = html("div.inspector");
    [this.problem, this.findings] = [html("div"), html("div")];
  }

  draw() {
    const { view, selected, draft } = this.app;
    const place = view.places[selected];
    keepingFocus(this.element, () => {
      if (draft?.step != null || draft?.idea) fill(this.element, this.form());
      else if (place) fill(this.element, this.title(place), draft ? this.form() : [this.findings, this.steps(place)]);
      else fill(this.element, this.welcome(), this.findings);
    });
    this.drawOutcome();
    this.drawFindings();
  }

  /** Under a title it has one line whether or not there is a profile yet, so that no step moves. */
  drawFindings() {
    const { app } = this;
    const { profile } = app.findings;
    const open = (label, tab) => app.tabs.names.includes(tab) ? button("link", label, () => app.tabs.open(tab), { "data-key": tab, title: label }) : label;
    const summary = profile?.code?.[app.selected];
    keepingFocus(this.findings, () => fill(this.findings, app.selected == null
      ? profile?.diagnosis && html("div.diagnosis", {}, html("h5", {}, "Where the time goes"), open(profile.diagnosis.title, "Coach"))
      : isProfiled(app.view) && html("div.compiled", {}, open(summary ?? "Assembly", "Assembly"))));
  }

  /** Only what a preview changes, so that a slider is not replaced while it is being dragged. */
  drawOutcome() {
    const { outcome } = this.app;
    fill(this.problem, outcome?.error && notice(outcome.error, "bad"));
    const apply = this.element.querySelector(".lwx-apply");
    apply?.setAttribute("aria-disabled", String(Boolean(outcome?.refusal || outcome?.error)));
  }

  welcome() {
    if (!this.app.isLive) return this.step();
    const key = (keys, meaning) => [html("span", {}, keys.map((x) => html("kbd", {}, x))), html("span", {}, meaning)];
    return html("div.welcome", {},
      html("h4", {}, "Click a loop or a statement"),
      html("p.muted", {}, "You will see which steps apply to it, and why the others do not. No step can change what the kernel computes."),
      html("div.legend", {},
        key(["↑", "↓"], "choose a line"),
        key(["←", "→", "/"], "fold, unfold, find"),
        key(["S", "R", "F", "T"], "split, reorder, fuse, tile"),
        key(["P", "V", "U"], "parallel, vectorize, unroll"),
        key(["Enter"], "apply"),
        key(["Z", "Y"], "undo, redo"),
        this.app.view.coach !== "off" && key(["N"], "what next?")));
  }

  /** For a reader: which step this is. */
  step() {
    const { history, groups, number } = this.app.view;
    const group = groups.find(({ first, last }) => first <= number && number <= last);
    return html("div.welcome", {},
      html("h4", {}, number ? `Step ${number} of ${history.length - 1}` : "The plain loops"),
      number > 0 && html("p", {}, group && html("b", {}, `${group.title}: `), stepText(history[number])),
      html("p.muted", {}, "Previous and Next, or Z and Y, go through the steps. Click a loop to see the memory that it touches."));
  }

  title(place) {
    const length = place.extent === null ? "until data end it" : `${place.isEndedByData ? "up to " : ""}${counted(place.extent, "iteration")}`;
    const detail = place.type === "loop" ? `${length}, ${place.kind}` : "";
    return html("h4", {}, `${place.type} `, html("code", {}, place.name), html("span.muted", {}, detail));
  }

  steps(place) {
    const { app } = this;
    if (!app.isLive) return placeFacts(place);
    if (!app.options) return html("p.muted", {}, "Trying each step…");
    if (app.options.error) return notice(app.options.error, "bad");
    const order = COMMON.toReversed();
    const options = app.options.result.toSorted((a, b) => order.indexOf(b.form.name) - order.indexOf(a.form.name));
    const chip = ({ form, isLegal }) => button(isLegal ? "step" : "step.refused", form.name, () => app.open(form), {
      "data-step": form.name,
      "data-key": form.name,
      "aria-keyshortcuts": SHORTCUTS[form.name],
      title: form.about.replaceAll("`", ""),
    });
    const legal = (isCommon) => options.filter((x) => x.isLegal && COMMON.includes(x.form.name) === isCommon);
    const refused = options.filter((each) => !each.isLegal);
    return [
      html("div.steps", {}, legal(true).map(chip)),
      html("div.steps.rare", {}, legal(false).map(chip)),
      place.type === "block" && placeFacts(place),
      refused.length > 0 && html("h5", {}, "Not here"),
      refused.map((each) => html("div.reason", {}, chip(each), " ", each.reason)),
      place.type === "loop" && [html("h5", {}, "One run of this loop"), placeFacts(place)],
    ];
  }

  form() {
    const { app } = this;
    const { form, step, title, idea } = app.draft;
    const events = {
      changed: () => app.preview(),
      redraw: () => {
        this.draw();
        app.preview();
      },
      released: () => step != null && app.apply({ keepOpen: true }),
    };
    return html("div.form", {},
      step != null || idea ? html("h4", {}, title ?? idea.title) : html("div.form-name", {}, form.name),
      step != null && html("p.muted", {}, "The steps after it are replayed. The old line stays as a branch."),
      idea ? ideaFacts(idea) : formFields(form, events),
      this.problem,
      html("div.actions", {},
        button("button.primary.apply", "Apply", () => app.apply(), { "data-key": "apply" }),
        button("button", step != null ? "Close" : "Cancel", () => app.cancel(), { "data-key": "cancel" })),
      idea ? codeBlock(idea.scriptLines) : html("p.about.muted", {}, prose(form.about)));
  }
}
