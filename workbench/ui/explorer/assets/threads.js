// A GPU kernel on the emulator: its counts, and which thread of the first block touches what.

const threadColour = (thread, threads) => `hsl(${(300 * thread) / Math.max(threads - 1, 1)} 75% 55%)`;

function coordinates(flat, shape) {
  return shape.map((size, n) => Math.floor(flat / product(shape.slice(n + 1))) % size);
}

/** The corner of a buffer where the accesses begin, each element in the colour of its thread. */
function threadMap(map, width, height, step) {
  const shape = map.shape.length ? map.shape : [1];
  const all = map.touches.map(([thread, flat, when]) => ({ thread, when, at: coordinates(flat, shape) }));
  const wanted = all.filter(({ when }) => step === null || when === step);
  const axes = shape.map((size, n) => {
    const used = [...new Set(wanted.map(({ at }) => at[n]))].sort((a, b) => a - b);
    // Columns are shown with their gaps, since the gaps are what spoils coalescing.
    if (n === shape.length - 1) return range(Math.min(size - used[0], 64)).map((x) => used[0] + x);
    return used.slice(0, n === shape.length - 2 ? 32 : 2);
  });
  const touches = all.filter(({ at }) => at.every((x, n) => axes[n].includes(x)));
  const spans = axes.map((axis) => (axis.length > 1 ? `${axis[0]}…${axis.at(-1)}` : axis[0]));
  const grid = new Grid(`${map.buffer}[${spans.join(", ")}]`, axes);
  const { canvas, pen, begin } = sharpCanvas(width, height, `The threads that touch ${map.buffer}`);
  arrange([grid], width, height);
  // The theme's colours are known only once the canvas is in the page.
  queueMicrotask(() => {
    begin([grid]);
    for (const isNow of [false, true]) {
      for (const { thread, when, at } of touches) {
        if ((step === null || when === step) !== isNow) continue;
        grid.paint(pen, grid.cellOf(at), threadColour(thread, map.threads), isNow ? 1 : 0.13);
      }
    }
  });
  return canvas;
}

function threadsPicture({ note, counts, maps }, width, height) {
  const figure = (value, label) => html("div.figure", {}, html("b", {}, value), label);
  const count = (name) => counts[name].toLocaleString("en-US");
  const drawn = maps.filter((each) => each.touches.length);
  const picture = html("div");
  const choice = { map: 0, step: null };
  const draw = () => fill(picture, threadMap(drawn[choice.map], width, height - (note ? 150 : 120), choice.step));
  const controls = html("div.controls");
  const drawControls = () => {
    const map = drawn[choice.map];
    const steps = [...new Set(map.touches.map((each) => each[2]))].sort((a, b) => a - b);
    const label = html("span.muted", {}, "all accesses");
    const oninput = (event) => {
      choice.step = steps[event.target.value - 1] ?? null;
      label.textContent = choice.step === null ? "all accesses" : `access ${event.target.value} of ${steps.length}`;
      draw();
    };
    const names = drawn.map((each, n) => [n, `${each.kind}s of ${each.buffer} (${each.space})${counts.launches.length > 1 ? ` in ${each.launch}` : ""}`]);
    fill(controls,
      dropDown("Buffer", names, choice.map, (n) => {
        Object.assign(choice, { map: n, step: null });
        drawControls();
      }),
      html("span.muted", {}, "thread 0"), html("span.spectrum"), html("span.muted", {}, String(map.threads - 1)),
      html("input", { type: "range", min: 0, max: steps.length, value: 0, "aria-label": "Access", oninput }), label);
    draw();
  };
  if (drawn.length) drawControls();
  return [
    note && notice(note),
    html("div.figures", {},
      figure(count("global_transactions"), "global transactions"),
      figure(`${Math.round(counts.coalescing * 100)}%`, "coalesced"),
      figure(count("bank_conflicts"), "bank conflicts"),
      figure(count("barriers"), "barriers"),
      counts.launches.slice(0, 1).map((each) => figure(`${product(each.grid)} × ${product(each.block)}`, "blocks × threads"))),
    controls,
    picture,
  ];
}
