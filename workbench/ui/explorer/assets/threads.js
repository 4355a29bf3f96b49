// A GPU kernel on the emulator: its counts, and one warp at a time. ui/gpu_pictures draws those.

function parsedPicture(text) {
  const picture = new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
  picture.setAttribute("preserveAspectRatio", "xMinYMin");
  return picture;
}

/** A picture, and under that of a request, sliders that choose another warp or access. */
function warpDrawing(app, chosen, number) {
  const frame = html("div", {}, parsedPicture(chosen.svg));
  const { node } = app.view;
  const at = { access: chosen.access, warp: chosen.warp };
  const slider = (name, count) => {
    const label = html("span.muted", {}, `${name} ${at[name]}`);
    const oninput = ({ target }) => {
      at[name] = Number(target.value);
      label.textContent = `${name} ${at[name]}`;
      app.link.latest("request", { node, choice: [number, at.access, at.warp] }, ({ result, error }) =>
        fill(frame, error ? notice(error, "bad") : parsedPicture(result)));
    };
    return count > 1 && [html("input", { type: "range", min: 0, max: count - 1, value: at[name], "aria-label": name, oninput }), label];
  };
  return [frame, app.isLive && html("div.controls", {}, slider("warp", chosen.warps), slider("access", chosen.accesses))];
}

function threadsPicture(app, { note, counts, pictures }) {
  const figure = (value, label) => html("div.figure", {}, html("b", {}, value), label);
  const count = (name) => counts[name].toLocaleString("en-US");
  const [choices, drawing] = [html("div.choices"), html("div.drawing")];
  const show = (chosen) => {
    // A step that mends a buffer should show that buffer mended, so the choice outlasts the step.
    if (chosen.excess > 1) app.tabs.pictureTitle = chosen.title;
    const choose = (each) => {
      app.tabs.pictureTitle = each.title;
      show(each);
    };
    keepingFocus(choices, () => fill(choices, pictures.map((each) => button("toggle",
      [each.title, html(`small.${each.excess > 1 ? "bad" : "muted"}`, {}, each.verdict)], () => choose(each),
      { "aria-pressed": String(each === chosen), "data-key": each.title }))));
    fill(drawing, warpDrawing(app, chosen, pictures.indexOf(chosen)));
  };
  const worth = (each) => each.excess + (each.warps ? each.isShared : 2) / 1000;
  const worst = pictures.toSorted((a, b) => worth(a) - worth(b)).at(-1);
  if (worst) show(pictures.find((each) => each.title === app.tabs.pictureTitle) ?? worst);
  queueMicrotask(() => reveal(choices, choices.querySelector('[aria-pressed="true"]')));
  return html("div.gpu", {},
    note && notice(note),
    html("div.figures", {},
      figure(count("global_transactions"), "global transactions"),
      figure(`${Math.round(counts.coalescing * 100)}%`, "coalesced"),
      figure(count("bank_conflicts"), "bank conflicts"),
      figure(count("barriers"), "barriers"),
      counts.launches.slice(0, 1).map((each) => figure(`${product(each.grid)} × ${product(each.block)}`, "blocks × threads"))),
    html("div.warps", {}, choices, drawing));
}
