// The tabs under the code. Only the open one asks the kernel for anything.

const SOURCES = { Lowered: "lowered", LLVM: "llvm", Assembly: "asm", CUDA: "cuda" };
const CPUS = [["", "This CPU"], ["avx2", "AVX2"], ["avx512", "AVX-512"], ["neon", "NEON"]];
const TABS = {
  cpu: ["Time", "Coach", "Explain", "Sizes", "Order", "Roofline", "Python", "Lowered", "LLVM", "Assembly", "CUDA"],
  cuda: ["Time", "Coach", "Explain", "Sizes", "Threads", "Order", "Python", "Lowered", "CUDA"],
  emulator: ["Threads", "Coach", "Explain", "Order", "Python", "Lowered", "CUDA"],
  reference: ["Order", "Python"],
};
/** What a saved page can show, beside its changes. */
const recordedTabs = (target) => ({ cpu: ["Time", "Coach", "Sizes", "Order"], cuda: ["Time", "Sizes", "Threads"], emulator: ["Threads"] })[target] ?? ["Order"];

class Tabs {
  constructor(app) {
    this.app = app;
    this.offered = app.isLive ? [...TABS[app.view.target]] : ["Changes", ...recordedTabs(app.view.target), "Python"];
    this.name = this.offered[0];
    this.arch = "";
    this.bar = html("div.tab-bar", { role: "tablist", onkeydown: (event) => this.keyPressed(event) });
    this.panel = html("div.panel", { role: "tabpanel" });
    this.element = html("div.tabs", {}, this.bar, this.panel);
  }

  get names() {
    const { sizes, coach } = this.app.view;
    const isShown = { Sizes: sizes.some((each) => each.isSize), Coach: coach !== "off", Explain: coach !== "off" };
    return this.offered.filter((name) => isShown[name] ?? true);
  }

  open(name) {
    if (!this.offered.includes(name)) this.offered.push(name);
    if ((name === "Sizes") !== (this.name === "Sizes")) this.app.link.ask("sweep", { is_wanted: name === "Sizes" });
    if (name === "Explain" || this.name === "Explain") this.app.link.ask("explain", { is_wanted: name === "Explain" });
    this.name = name;
    if (name === "Roofline") this.app.link.ask("roofs");
    this.draw();
  }

  keyPressed(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    this.open(this.names.at((this.names.indexOf(this.name) + move) % this.names.length));
    this.bar.querySelector('[aria-selected="true"]').focus();
  }

  /** What the open tab depends on. It is drawn again only when that changes. */
  get subject() {
    const { view, timings, draft, compared, findings } = this.app;
    const shared = [this.name, view.kernel, view.node, view.sizes, this.element.clientWidth, this.element.clientHeight, this.app.element.dataset.theme];
    if (["Time", "Sizes", "Roofline"].includes(this.name)) shared.push(timings, view.history);
    if (this.name === "Coach") shared.push(findings, timings.isPaused, draft?.idea?.key);
    if (this.name === "Explain") shared.push(findings.explanation, findings.isWaiting);
    if (this.name === "Assembly") shared.push(Boolean(findings.profile));
    if (this.name === "Order") shared.push(draft);
    if (this.name === "Python") shared.push(view.script);
    if (this.name === "Compare") shared.push(compared, view.isExact, timings.steps);
    return JSON.stringify([...shared, this.arch, this.level]);
  }

  draw() {
    if (!this.names.includes(this.name)) return this.open(this.names[0]);
    if (this.name === "Assembly") markAssembly(this.app, this.panel);
    const subject = this.subject;
    if (subject === this.drawn || !this.panel.clientWidth) return;
    this.drawn = subject;
    this.drawBar();
    if (this.panel.dataset.tab !== this.name) fill(this.panel, html("p.muted", {}, "Working…"));
    this.panel.dataset.tab = this.name;
    const size = [this.element.clientWidth - 24, this.panel.offsetHeight - 16];
    this[this.name in SOURCES ? "drawSource" : `draw${this.name}`](...size);
  }

  drawBar() {
    const subject = [this.name, ...this.names].join();
    if (subject === this.drawnBar) return;
    this.drawnBar = subject;
    keepingFocus(this.bar, () => fill(this.bar, this.names.map((name) => button("tab", name, () => this.open(name), {
      role: "tab", "aria-selected": String(name === this.name), tabindex: name === this.name ? 0 : -1, "data-key": name,
    }))));
  }

  show(content) {
    this.panel.removeAttribute("aria-busy");
    keepingFocus(this.panel, () => fill(this.panel, content));
    if (this.name === "Assembly") markAssembly(this.app, this.panel);
  }

  /** Ask for the tab's data, and draw it unless the tab has moved on by then. */
  fetch(topic, given, draw, header = null) {
    const subject = this.drawn;
    this.panel.setAttribute("aria-busy", "true");
    this.app.link.latest(topic, given, ({ result, error }) => {
      if (this.drawn === subject) this.show(error ? [header, notice(error, "bad")] : draw(result));
    });
  }

  drawTime(width, height) {
    this.show(timeChart(this.app, width, height));
  }

  drawSizes(width, height) {
    this.show(sweepChart(this.app, (axis) => this.app.command("sweep", { is_wanted: true, axis }), width, height));
  }

  drawRoofline(width, height) {
    const choose = (level) => {
      this.level = level;
      this.draw();
    };
    this.show(rooflineChart(this.app, this.level, choose, width, height));
  }

  drawCoach() {
    this.show(coachPanel(this.app));
  }

  drawExplain() {
    this.show(explanationPanel(this.app));
  }

  drawPython() {
    const { script, scriptLines } = this.app.view;
    this.show([copyButton(script), codeBlock(scriptLines)]);
  }

  drawSource() {
    const given = { node: this.app.view.node, form: SOURCES[this.name], arch: this.arch };
    const choose = (arch) => {
      this.arch = arch;
      this.draw();
    };
    const cpus = given.form === "asm" && html("div.controls", {}, CPUS.map(([arch, label]) =>
      button("toggle", label, () => choose(arch), { "aria-pressed": String(arch === this.arch), "data-key": label })));
    this.fetch("source", given, (source) => [
      copyButton(source.text), cpus, source.note && notice(source.note),
      cpus ? assemblyListing(this.app, source) : source.sections.map(({ title, lines }) => [title && html("h5", {}, title), codeBlock(lines)]),
    ], cpus);
  }

  drawOrder(width, height) {
    const { view, draft, selected } = this.app;
    const given = { node: view.node, form: draft?.form ?? null, step: draft?.step ?? null };
    const fontSize = parseFloat(getComputedStyle(this.panel).fontSize);
    this.fetch("order", given, (data) => data.iterations.length
      ? new OrderPicture(data, view.places[selected]?.name, width, height, fontSize).element
      : notice("This kernel has no iterations to draw."));
  }

  drawThreads() {
    this.fetch("threads", { node: this.app.view.node }, (data) => threadsPicture(this.app, data));
  }

  drawChanges() {
    const { view, timings } = this.app;
    const [before, after] = [view.history[view.number - 1], view.history[view.number]];
    const title = (step) => [html("span", {}, `${step.number}: ${stepText(step)}`), timeLabel(timings.steps[step.id])];
    this.show(before ? sideBySide(view.changes, [title(before), title(after)]) : notice("No step has been taken yet."));
    reveal(this.panel, this.panel.querySelector(".lwx-added, .lwx-removed"));
  }

  drawCompare() {
    const { view, compared, timings } = this.app;
    const title = (step) => [html("span", {}, `${step.number + (step.more ?? 0)}: ${step.more ? "branch from " : ""}${stepText(step)}`), timeLabel(timings.steps[step.id])];
    const current = view.history.find((step) => step.id === view.node);
    this.fetch("compare", { first: compared.id, second: view.node }, (diff) => sideBySide(diff, [title(compared), title(current)]));
  }
}
