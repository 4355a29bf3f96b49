// One view of an explorer: what is chosen and being drafted, the toolbar, and the keyboard.
// widget.js and reader.js each add their own tools.

const tool = (kind, label, onclick, attributes) => button(kind, label, onclick, { "data-key": label, ...attributes });

/** Few fonts have this sign. */
const corners = () => svg("svg", { width: 11, height: 11, viewBox: "0 0 11 11" },
  svg("path", { d: "M1 4V1h3M7 1h3v3M10 7v3H7M4 10H1V7", fill: "none", stroke: "currentColor", "stroke-width": 1.4 }));

class App {
  constructor(model) {
    this.model = model;
    this.link = new Link(model);
    /** The id of the chosen loop or block, and the kernel's answer on the steps for it. */
    this.selected = this.options = null;
    /** The open form; `step` is set if it edits an earlier step. And what it would lead to. */
    this.draft = this.outcome = null;
    this.view = model.get("view");
    this.code = new CodePane(this);
    this.origin = new OriginPane(this);
    this.finder = new Finder(this);
    this.inspector = new Inspector(this);
    this.history = new HistoryPane(this);
    this.tabs = new Tabs(this);
    [this.leading, this.trailing] = [html("div.tools"), html("div.tools")];
    this.figures = html("span.status", { role: "status" });
    [this.banner, this.sizes, this.message] = [html("div.messages"), html("div"), html("div.messages")];
    this.element = html("div.root", { onkeydown: (event) => this.keyPressed(event) },
      html("div.toolbar", {}, this.leading, this.finder.element, this.figures, this.trailing),
      this.banner,
      this.sizes,
      html("div.body", {}, html("div.texts", {}, this.origin.element, this.code.element), this.inspector.element, this.tabs.element, this.history.element),
      this.message);
    this.element.classList.add("tex2jax_ignore", "mathjax_ignore");
  }

  /** Whether there is a kernel to take steps. */
  get isLive() {
    return true;
  }

  get timings() {
    return this.model.get("timings");
  }

  get isTimed() {
    return this.view.target === "cpu" || this.view.target === "cuda";
  }

  /** What the coach has found of the step on show. */
  get findings() {
    return this.timings.coach?.[this.view.node] ?? {};
  }

  get ends() {
    const { number, history } = this.view;
    return { canUndo: number > 0, canRedo: number < history.length - 1 };
  }

  lastTools() {}

  historyTools() {
    return [];
  }

  banners() {}

  /** Draw it in `host`, and follow the model and the theme. The result undoes that. */
  mount(host) {
    host.append(this.element);
    const listeners = {
      "change:view": () => this.viewChanged(),
      "change:timings": () => this.timingsChanged(),
    };
    const pointer = new AbortController();
    this.followPointer(pointer.signal);
    for (const [name, listener] of Object.entries(listeners)) this.model.on(name, listener);
    const resizes = new ResizeObserver(() => {
      this.followTheme(host);
      this.history.revealCurrent();
    });
    resizes.observe(this.tabs.element);
    const themes = new MutationObserver(() => setTimeout(() => this.followTheme(host), 100));
    for (const each of [document.body, document.documentElement]) themes.observe(each, { attributes: true });
    this.draw();
    return () => {
      for (const [name, listener] of Object.entries(listeners)) this.model.off(name, listener);
      pointer.abort();
      resizes.disconnect();
      themes.disconnect();
      this.link.close();
    };
  }

  /** A click is lost if its element is replaced between press and release, so new times wait. */
  followPointer(signal) {
    const released = ({ buttons }) => this.isPressed && !buttons && setTimeout(() => {
      this.isPressed = false;
      this.timingsChanged();
    });
    this.element.addEventListener("pointerdown", () => (this.isPressed = true), { capture: true, signal });
    for (const name of ["pointerup", "pointercancel", "pointermove"]) addEventListener(name, released, { capture: true, signal });
  }

  timingsChanged() {
    if (!this.isPressed && this.view === this.model.get("view") && this.drawnTimings !== this.timings) this.drawTimings();
  }

  /** The kernel has sent a new view: after a click here, or a step made from code. */
  viewChanged() {
    const before = this.view;
    const view = (this.view = this.model.get("view"));
    if (view.node !== before.node || view.kernel !== before.kernel || JSON.stringify(view.sizes) !== JSON.stringify(before.sizes)) {
      const edited = this.draft?.keepOpen && view.history.find((x) => x.number === this.draft.number);
      if (edited) Object.assign(this.draft, { step: edited.id });
      else this.draft = null;
      this.outcome = this.options = null;
      this.say();
      // After a split or the like, go on with what it made.
      const successor = this.selected != null && view.created.length ? view.created.at(-1) : null;
      if (!view.places[this.selected]) this.selected = successor;
      // Not before the new loops are on screen: trying every step keeps the kernel busy.
      requestAnimationFrame(() => setTimeout(() => this.options || this.askOptions()));
    }
    this.draw();
  }

  draw() {
    keepingFocus(this.banner, () => fill(this.banner, this.banners()));
    this.drawToolbar();
    this.drawSizes();
    this.code.draw();
    this.inspector.draw();
    this.drawTimings();
  }

  /** The fields are made once for each kernel, so that no answer takes away what is being typed. */
  drawSizes() {
    const { kernel, sizes } = this.view;
    if (this.sizes.dataset.kernel !== kernel) fill(this.sizes, sizeFields(this));
    this.sizes.dataset.kernel = kernel;
    for (const [n, input] of this.sizes.querySelectorAll("input").entries()) {
      const text = String(sizes[n].value ?? "");
      if (input.defaultValue !== text) input.value = input.defaultValue = text;
    }
  }

  drawChoice() {
    this.code.draw();
    this.inspector.draw();
    this.tabs.draw();
  }

  drawTimings() {
    if (!this.drawnTimings || this.drawnTimings.isPaused !== this.timings.isPaused) {
      keepingFocus(this.trailing, () => fill(this.trailing, this.lastTools()));
    }
    this.drawnTimings = this.timings;
    keepingFocus(this.figures, () => fill(this.figures, this.isTimed && this.status()));
    this.code.shade();
    this.inspector.drawFindings();
    this.history.draw();
    this.tabs.draw();
  }

  drawToolbar() {
    const { kernels, kernel, isExact } = this.view;
    const show = (name) => this.command("show", { kernel: name, is_exact: isExact });
    const menu = kernels.length > 1 && dropDown("Kernel", kernels.map((name) => [name, name]), kernel, show);
    keepingFocus(this.leading, () => fill(this.leading, menu || html("span.title", {}, kernel), this.tools(),
      document.fullscreenEnabled && tool("button", corners(), () => this.toggleFullScreen(), { "data-key": "full screen", "aria-label": "Full screen", title: "Full screen" })));
  }

  status() {
    const { steps, baselines, operations, isPaused } = this.timings;
    const timing = steps[this.view.node];
    if (!timing) return html("span.muted", {}, isPaused || !this.isLive ? "not timed" : "timing…");
    if (timing.error) return html("span.bad", { title: timing.error }, "cannot be timed");
    const { seconds, spread, isRight, isBusy, caveat } = timing;
    const versus = (name, other) => html("span.muted.versus", { title: name }, other < seconds
      ? `${formatNumber(seconds / other)}× slower than ${name}` : `${formatNumber(other / seconds)}× as fast as ${name}`);
    const baseline = baselines.find((each) => each.seconds);
    const title = "The results, compared with those of the unscheduled kernel on random data";
    return [
      button("timing", formatSeconds(seconds), () => this.command("retime"), {
        title: `± ${Math.round(spread * 100)}%. Click to time it again.`, "data-node": this.view.node, "data-key": "retime",
      }),
      operations > 0 && html("span.muted.rate", {}, `${formatNumber(operations / seconds / 1e9)} GFLOP/s`),
      baseline ? versus(baseline.name, baseline.seconds)
        : this.view.number > 0 && steps[0]?.seconds && versus("the start", steps[0].seconds),
      isBusy && html("span.muted", { title: "Other work disturbed this timing. Click the time to take it again." }, "busy machine"),
      isRight === null || (isRight && caveat) ? html("span.muted", { title: caveat || title }, "not checked")
        : html(`span.${isRight ? "good" : "bad"}`, { title }, isRight ? "✓ checked" : "✗ results differ"),
    ];
  }

  async command(topic, given) {
    this.report(await this.link.ask(topic, given));
  }

  report({ result, error }) {
    this.say(error ? notice(error, "bad") : result?.note && notice(result.note));
  }

  say(content) {
    fill(this.message, content);
  }

  toggleFullScreen() {
    if (document.fullscreenElement) document.exitFullscreen();
    else this.element.requestFullscreen();
  }

  select(place, { takesFocus = true } = {}) {
    if (place !== this.selected) this.options = null;
    Object.assign(this, { selected: place, draft: null, outcome: null, awaited: null });
    if (!this.options) this.askOptions();
    this.drawChoice();
    if (takesFocus) this.code.element.focus({ preventScroll: true });
  }

  askOptions() {
    const [node, place] = [this.view.node, this.selected];
    if (place == null || !this.isLive) return;
    this.link.latest("options", { node, place }, (reply) => {
      if (node !== this.view.node || place !== this.selected) return;
      this.options = reply;
      if (this.awaited) this.openByName(this.awaited);
      else if (!this.draft) this.inspector.draw();
    });
  }

  /** A step's key may be pressed before the kernel has said which steps there are. */
  openByName(name) {
    this.awaited = this.options ? null : name;
    const option = this.options?.result?.find((each) => each.form.name === name);
    if (option) this.open(option.form);
    else this.inspector.draw();
  }

  open(form, editing = {}) {
    this.draft = { form: structuredClone(form), step: null, ...editing };
    this.outcome = null;
    this.code.draw();
    this.inspector.draw();
    const first = ["input[type=range]", ".lwx-apply"].map((x) => this.inspector.element.querySelector(x));
    first.find(Boolean).focus({ preventScroll: true });
    if (this.draft.step === null) this.preview();
  }

  suggest() {
    this.tabs.open("Coach");
    this.command("suggest", { is_wanted: true });
  }

  /** To the kernel an idea is one more form, so it is previewed, drawn and applied like a step. */
  openIdea(idea) {
    this.open({ name: idea.title, idea: idea.key }, { idea });
  }

  async takeIdea(idea) {
    this.draft = { form: { name: idea.title, idea: idea.key }, step: null, idea };
    await this.apply();
    this.inspector.draw();
  }

  async edit(step) {
    if (step.kernel !== this.view.kernel) await this.command("show", { kernel: step.kernel, is_exact: this.view.isExact });
    const { result, error } = await this.link.ask("form", { step: step.id });
    if (error) this.report({ error });
    else this.open(result, { step: step.id, number: step.number, title: `Step ${step.number}: ${step.label}` });
  }

  request() {
    return { node: this.view.node, form: this.draft.form, step: this.draft.step };
  }

  showOutcome(draft, node, { result, error }) {
    if (this.draft !== draft || this.view.node !== node) return;
    this.outcome = result ?? { error };
    this.code.draw();
    this.inspector.drawOutcome();
    this.tabs.draw();
    if (this.outcome.refusal && draft.step === null && this.view.coach !== "off") this.askRemedy();
  }

  askRemedy() {
    const { outcome } = this;
    this.link.latest("remedy", this.request(), ({ result }) => {
      if (!result || outcome !== this.outcome) return;
      outcome.refusal.remedy = result;
      this.code.draw();
    });
  }

  preview() {
    const { draft, view } = this;
    this.link.latest("preview", this.request(), (reply) => this.showOutcome(draft, view.node, reply));
  }

  async apply({ keepOpen = false } = {}) {
    const { draft, view } = this;
    if (draft.isApplying) {
      draft.hasMovedSince = keepOpen;
      return;
    }
    Object.assign(draft, { keepOpen, isApplying: true, hasMovedSince: false });
    if (!keepOpen) this.code.element.focus({ preventScroll: true });
    const reply = await this.link.ask("apply", { ...this.request(), is_retry: Boolean(draft.hasApplied) });
    const isApplied = !reply.error && !reply.result.refusal;
    Object.assign(draft, { keepOpen: false, isApplying: false, hasApplied: draft.hasApplied || isApplied });
    if (isApplied) this.report(reply);
    if (isApplied && draft.idea && this.tabs.name === "Coach") this.suggest();
    if (this.draft !== draft) return;
    if (draft.hasMovedSince) this.apply({ keepOpen });
    else if (!isApplied) this.showOutcome(draft, view.node, reply);
    else if (!keepOpen) this.cancel();
  }

  cancel() {
    if (!this.draft) this.selected = this.options = null;
    this.draft = this.outcome = null;
    this.drawChoice();
    this.code.element.focus({ preventScroll: true });
  }

  compare(step) {
    this.compared = step;
    this.tabs.open("Compare");
  }

  move(direction) {
    const places = [...new Set(this.code.shownLines().map((line) => line.place))].filter((x) => x != null);
    const position = places.indexOf(this.selected) + direction;
    if (places.length) this.select(places[Math.min(Math.max(position, 0), places.length - 1)]);
  }

  /** What a key does where the focus is, or nothing. */
  actionFor({ key, target, shiftKey, ctrlKey, metaKey, altKey }) {
    const letter = key.toLowerCase();
    const isInCode = target === this.code.element;
    if (altKey || (key === "Enter" && (shiftKey || ctrlKey || metaKey))) return null;
    if (key === "Escape" && (this.draft || this.selected != null || target === this.finder.input)) return () => this.cancel();
    if (key === "Enter" && this.draft && (isInCode || target.matches(".lwx-form input"))) return () => this.apply();
    if (key === "Enter" && isInCode) return () => this.inspector.element.querySelector("button")?.focus();
    if (target.matches("select, input[type=text], input[type=number]")) return null;
    if (letter === "z" || letter === "y") return () => this.command(letter === "y" || shiftKey ? "redo" : "undo");
    if (ctrlKey || metaKey) return null;
    if (isInCode && (key === "ArrowUp" || key === "ArrowDown")) return () => this.move(key === "ArrowUp" ? -1 : 1);
    if (isInCode && (key === "ArrowLeft" || key === "ArrowRight")) return () => this.code.fold(this.selected, key === "ArrowLeft");
    if (letter === "n" && this.isLive && this.view.coach !== "off") return () => this.suggest();
    if (key === "/") return () => this.finder.focus();
    const step = Object.keys(SHORTCUTS).find((name) => SHORTCUTS[name] === letter);
    return step && this.isLive && this.selected != null ? () => this.openByName(step) : null;
  }

  keyPressed(event) {
    const action = this.actionFor(event);
    if (!action) return;
    event.preventDefault();
    action();
  }

  /** Dark or light, by the colour of the text around the widget: every notebook sets that. */
  followTheme(host) {
    const [red, green, blue] = getComputedStyle(host).color.match(/[\d.]+/g)?.map(Number) ?? [0, 0, 0];
    this.element.dataset.theme = red + green + blue > 384 ? "dark" : "light";
    this.tabs.draw();
  }
}
