// The order of iteration, animated: a block's iterations with their dependences, and beside them
// each buffer, with the elements that are touched now and those that were touched lately.

/** A grid for some axes. The last runs across; the others run down, with a gap between planes. */
class Grid {
  constructor(title, axes) {
    this.title = title;
    this.axes = axes.length ? axes : [[0]];
    this.columns = this.axes.at(-1).length;
    this.planeRows = this.axes.at(-2)?.length ?? 1;
    const planes = product(this.axes.slice(0, -2).map((axis) => axis.length));
    this.planesAcross = Math.ceil(Math.sqrt((planes * this.planeRows) / this.columns / 2));
    this.planesAcross = Math.min(this.planesAcross, planes);
    this.count = planes * this.planeRows * this.columns;
    this.width = this.planesAcross * (this.columns + 0.5) - 0.5;
    this.height = Math.ceil(planes / this.planesAcross) * (this.planeRows + 0.5) - 0.5;
  }

  cellOf(position) {
    return position.reduce((cell, at, n) => cell * this.axes[n].length + this.axes[n].indexOf(at), 0);
  }

  centre(cell) {
    const row = Math.floor(cell / this.columns);
    const plane = Math.floor(row / this.planeRows);
    const across = (plane % this.planesAcross) * (this.columns + 0.5) + (cell % this.columns);
    const down = Math.floor(plane / this.planesAcross) * (this.planeRows + 0.5) + (row % this.planeRows);
    return [this.x + (across + 0.5) * this.size, this.y + (down + 0.5) * this.size];
  }

  paint(pen, cell, colour, opacity = 1) {
    const [x, y] = this.centre(cell);
    const side = this.size - (this.size > 8 ? 2 : 1);
    Object.assign(pen, { fillStyle: colour, globalAlpha: opacity });
    pen.beginPath();
    pen.roundRect(x - side / 2, y - side / 2, side, side, side / 7);
    pen.fill();
  }
}

/** Place grids in rows, with the largest cells that fit. The first may have a column to itself. */
function arrange(grids, width, height, lead = null) {
  const [gap, caption] = [22, 22];
  let left = 4;
  if (lead) {
    const size = Math.min((width * 0.4) / lead.width, (height - caption - 4) / lead.height, 64);
    Object.assign(lead, { size, x: left, y: caption });
    left += Math.max(lead.width * size, 170) + gap * 1.5;
  }
  for (let size = 40; size >= 1; size--) {
    let [x, y, rowHeight, widest] = [left, caption, 0, 0];
    for (const grid of grids) {
      const room = Math.max(grid.width * size, grid.title.length * 7);
      if (x > left && x + room > width) [x, y, rowHeight] = [left, y + rowHeight + caption + 6, 0];
      Object.assign(grid, { size, x, y });
      [x, rowHeight] = [x + room + gap, Math.max(rowHeight, grid.height * size)];
      widest = Math.max(widest, x - gap);
    }
    if (y + rowHeight <= height && widest <= width) return;
  }
}

function arrow(pen, [x1, y1], [x2, y2], colour, opacity, inset) {
  const length = Math.hypot(x2 - x1, y2 - y1);
  const [dx, dy] = [(x2 - x1) / length, (y2 - y1) / length];
  const [tipX, tipY] = [x2 - dx * inset, y2 - dy * inset];
  Object.assign(pen, { strokeStyle: colour, fillStyle: colour, globalAlpha: opacity, lineWidth: 1.6 });
  pen.beginPath();
  pen.moveTo(x1 + dx * inset, y1 + dy * inset);
  pen.lineTo(tipX - dx * 4, tipY - dy * 4);
  pen.stroke();
  pen.beginPath();
  pen.moveTo(tipX, tipY);
  for (const side of [3.5, -3.5]) pen.lineTo(tipX - dx * 7 - dy * side, tipY - dy * 7 + dx * side);
  pen.fill();
}

/** A canvas that is sharp on any screen, and a function that clears it and gives the theme's colours. */
function sharpCanvas(width, height, label) {
  const ratio = window.devicePixelRatio || 1;
  const style = `width: ${width}px; height: ${height}px`;
  const canvas = html("canvas", { width: width * ratio, height: height * ratio, style, role: "img", "aria-label": label });
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  const begin = (grids) => {
    const theme = getComputedStyle(canvas);
    const names = ["ink", "muted", "accent", "write", "bad", "keyword"];
    const colours = Object.fromEntries(names.map((x) => [x, theme.getPropertyValue(`--lwx-${x}`)]));
    pen.clearRect(0, 0, width, height);
    for (const grid of grids) {
      Object.assign(pen, { fillStyle: colours.ink, globalAlpha: 1, font: `600 12px ${theme.fontFamily}`, textAlign: "left" });
      pen.fillText(grid.title, grid.x + 1, grid.y - 7);
      for (let cell = 0; cell < grid.count; cell++) grid.paint(pen, cell, colours.muted, 0.14);
    }
    return colours;
  };
  return { canvas, pen, begin };
}

class OrderPicture {
  constructor(data, preferredBlock, width, height, fontSize) {
    Object.assign(this, { data, width, height: height - (data.cache ? 7.7 : 6.4) * fontSize, now: 0 });
    this.buffers = data.buffers.map((each) => new Grid(`${each.name} [${each.shape.join("×")}]`, each.axes));
    this.iterations = data.iterations.map(([moment, block, point, loops, touches]) => ({
      moment, block, point, loops,
      touches: touches.map(([n, at, isWrite, isMiss]) => ({ grid: this.buffers[n], cell: this.buffers[n].cellOf(at), isWrite, isMiss })),
    }));
    this.dependences = data.dependences.map(([first, second, kind, isBroken]) =>
      ({ first: this.iterations[first], second: this.iterations[second], kind, isBroken }));
    this.broken = this.dependences.filter((each) => each.isBroken);
    this.inOrder = this.iterations.toSorted((a, b) => a.moment - b.moment);
    this.last = this.inOrder.at(-1).moment;
    const counts = data.blocks.map((_, n) => this.iterations.filter((each) => each.block === n).length);
    const preferred = data.blocks.findIndex((each, n) => each.name === preferredBlock && counts[n]);
    const busiest = counts.lastIndexOf(Math.max(...counts));
    this.present = range(counts.length).filter((n) => counts[n]);
    Object.assign(this, sharpCanvas(width, this.height, "The order of iteration"));
    this.controls = html("div.controls");
    this.caption = html("div.caption");
    this.element = html("div.order", {}, this.controls, this.canvas, this.caption);
    this.chooseBlock(this.broken[0]?.second.block ?? (preferred < 0 ? busiest : preferred));
    const prefersStill = matchMedia("(prefers-reduced-motion: reduce)").matches;
    if (prefersStill || this.broken.length) this.show(this.last);
    else this.play(true);
  }

  chooseBlock(block) {
    const { kinds } = this.data.blocks[block];
    const witness = this.broken.find((each) => each.first.block === block && each.second.block === block);
    // Show the axes along which a dependence breaks, else the spatial ones.
    const worth = (n) => 2 * (witness?.first.point[n] !== witness?.second.point[n]) + (kinds[n] !== "reduce");
    this.block = block;
    this.chooseAxes(range(kinds.length).sort((a, b) => worth(a) - worth(b)).slice(-2).sort((a, b) => a - b));
  }

  chooseAxes(axes) {
    const { name, iterators } = this.data.blocks[this.block];
    const own = this.iterations.filter((each) => each.block === this.block);
    const values = axes.map((n) => [...new Set(own.map((each) => each.point[n]))].sort((a, b) => a - b));
    const directions = axes.map((n, at) => `${iterators[n]} ${at === axes.length - 1 ? "→" : "↓"}`);
    this.axes = axes;
    this.space = new Grid(`Iterations of ${name}:  ${directions.join("  ")}`, values);
    for (const each of own) each.cell = this.space.cellOf(axes.map((n) => each.point[n]));
    // Several iterations may fall on one pair of cells, and then the earliest draws the arrow.
    const arrows = new Map();
    for (const each of this.dependences) {
      const { first, second, isBroken } = each;
      const key = `${first.cell} ${second.cell} ${isBroken}`;
      if (first.block === this.block && second.block === this.block && first.cell !== second.cell) {
        if (!arrows.has(key)) arrows.set(key, each);
      }
    }
    this.arrows = [...arrows.values()].sort((a, b) => a.isBroken - b.isBroken);
    arrange(this.buffers, this.width, this.height, this.space);
    this.drawControls();
    this.show(this.now);
  }

  drawControls() {
    const { blocks } = this.data;
    const { iterators } = blocks[this.block];
    const pairs = iterators.flatMap((a, m) => iterators.slice(m + 1).map((b, n) => [`${m},${m + 1 + n}`, `${a} × ${b}`]));
    this.playButton = button("button.play", this.isPlaying ? "Pause" : "Play", () => this.play(!this.isPlaying), { "data-key": "play" });
    this.slider = html("input", {
      type: "range", min: 0, max: this.last, "aria-label": "Moment",
      oninput: () => {
        this.play(false);
        this.show(Number(this.slider.value));
      },
    });
    fill(this.controls, this.playButton, this.slider,
      this.present.length > 1 && dropDown("Block", this.present.map((n) => [n, blocks[n].name]), this.block, (n) => this.chooseBlock(n)),
      pairs.length > 1 && dropDown("Axes", pairs, String(this.axes), (pair) => this.chooseAxes(pair.split(",").map(Number))));
  }

  play(isPlaying) {
    this.isPlaying = isPlaying;
    this.playButton.textContent = isPlaying ? "Pause" : "Play";
    clearInterval(this.timer);
    if (!isPlaying) return;
    if (this.now >= this.last) this.show(0);
    const interval = Math.min(Math.max(20000 / (this.last + 1), 33), 350);
    const stride = Math.ceil((this.last * interval) / 25000) || 1;
    this.timer = setInterval(() => {
      if (this.now >= this.last || !this.canvas.isConnected) this.play(false);
      else this.show(Math.min(this.now + stride, this.last));
    }, interval);
  }

  show(now) {
    this.slider.value = this.now = now;
    // The theme's colours are known only once the canvas is in the page.
    queueMicrotask(() => this.paint());
  }

  paint() {
    const { now } = this;
    const colours = this.begin([this.space, ...this.buffers]);
    const past = this.inOrder.filter((each) => each.moment <= now);
    const running = past.filter((each) => each.moment === now);
    this.drawBuffers(past, colours);
    const misses = this.drawMisses(past, colours);
    this.drawSpace(past, colours);
    this.drawCaption(running, misses);
  }

  drawBuffers(past, { accent, write }) {
    const latest = new Map(this.buffers.map((grid) => [grid, new Map()]));
    for (const { moment, touches } of past) {
      for (const { grid, cell, isWrite } of touches) latest.get(grid).set(cell, [moment, isWrite]);
    }
    const memory = Math.max(this.last / 16, 3);
    for (const [grid, cells] of latest) {
      for (const [cell, [moment, isWrite]] of cells) {
        const age = this.now - moment;
        grid.paint(this.pen, cell, isWrite ? write : accent, age ? 0.1 + 0.5 * Math.exp(-age / memory) : 1);
      }
    }
  }

  /** A dot on each element that has missed the cache, larger the more often; and each buffer's count. */
  drawMisses(past, { bad }) {
    const { pen } = this;
    const tallies = new Map(this.buffers.map((grid) => [grid, { touches: 0, misses: 0, cells: new Map() }]));
    for (const { grid, cell, isMiss } of past.flatMap((each) => each.touches)) {
      const tally = tallies.get(grid);
      tally.touches++;
      tally.misses += Boolean(isMiss);
      if (isMiss) tally.cells.set(cell, (tally.cells.get(cell) ?? 0) + 1);
    }
    Object.assign(pen, { fillStyle: bad, globalAlpha: 0.9 });
    for (const [grid, { cells }] of tallies) {
      for (const [cell, count] of cells) {
        pen.beginPath();
        pen.arc(...grid.centre(cell), grid.size * Math.min(0.12 * Math.sqrt(count), 0.36), 0, 2 * Math.PI);
        pen.fill();
      }
    }
    const counts = [...tallies.values()].map(({ misses, touches }, n) => touches && `${this.data.buffers[n].name} ${misses} of ${touches}`);
    return counts.filter(Boolean).join(", ") || "none yet";
  }

  drawSpace(past, colours) {
    const { pen, space } = this;
    const own = past.filter((each) => each.block === this.block);
    const firstVisits = new Map();
    for (const each of own) if (!firstVisits.has(each.cell)) firstVisits.set(each.cell, each.moment);
    const ranks = [...new Set(firstVisits.values())];
    const total = new Set(this.inOrder.filter((x) => x.block === this.block).map((x) => x.cell)).size;
    const cells = [...firstVisits.keys()];
    for (const [cell, moment] of firstVisits) {
      const share = cells.findIndex((each) => firstVisits.get(each) === moment) / total;
      space.paint(pen, cell, `hsl(${215 - 175 * share} 70% 52%)`, 0.42);
    }
    for (const each of own) if (each.moment === this.now) space.paint(pen, each.cell, colours.write);
    // Arrows and a path together are too much, so with arrows the order is left to the colours,
    // and to numbers where there is room.
    if (this.arrows.length && space.size >= 34) {
      Object.assign(pen, { fillStyle: colours.ink, globalAlpha: 0.75, font: "9px sans-serif", textAlign: "left" });
      for (const [cell, moment] of firstVisits) {
        const [x, y] = space.centre(cell);
        pen.fillText(ranks.indexOf(moment) + 1, x - space.size / 2 + 3, y - space.size / 2 + 11);
      }
    } else if (!this.arrows.length && ranks.length === cells.length) {
      Object.assign(pen, { strokeStyle: colours.ink, globalAlpha: 0.55, lineWidth: 1.3, lineJoin: "round" });
      pen.beginPath();
      for (const cell of cells) pen.lineTo(...space.centre(cell));
      pen.stroke();
    }
    for (const { first, second, isBroken } of this.arrows) {
      const opacity = isBroken || second.moment === this.now ? 1 : 0.4;
      arrow(pen, space.centre(first.cell), space.centre(second.cell), isBroken ? colours.bad : colours.ink, opacity, space.size / 9);
    }
    // What the running iteration needs from other blocks: from where they wrote to where it writes.
    const written = ({ touches }) => touches.findLast((each) => each.isWrite);
    const needed = this.dependences.filter((x) => x.second.moment === this.now && x.kind === "flow" && x.first.block !== x.second.block);
    for (const { first, second } of needed.slice(0, 12)) {
      const [from, to] = [written(first), written(second)];
      if (from && to && (from.grid !== to.grid || from.cell !== to.cell)) {
        arrow(pen, from.grid.centre(from.cell), to.grid.centre(to.cell), colours.keyword, 0.9, 2);
      }
    }
  }

  drawCaption(running, misses) {
    const { blocks, isScaled, isWhole, isRefused, hasDataLoops, cache } = this.data;
    const { name, loops } = blocks[running[0].block];
    const values = loops.map(([loop, extent], n) => {
      const differs = running.some((each) => each.loops[n] !== running[0].loops[n]);
      return `${loop}=${differs ? `all ${extent ?? ""}` : running[0].loops[n]}`;
    });
    const scope = !isWhole ? "The first iterations only." : hasDataLoops ? "Scaled down, and as if data ended no loop early." : isScaled ? "Sizes and tiles are scaled down." : "";
    const story = !isRefused ? `${scope} An arrow leads to an iteration that depends on another.`
      : this.broken.length ? `The refused order would break ${this.broken.length} dependences, drawn in red.`
      : "This is the refused order. Its conflict does not arise at this small size.";
    fill(this.caption,
      html("div", {}, html("code", {}, `${name}: ${values.join(" ")}`)),
      html("div", {}, html("span.swatch.read"), "read ", html("span.swatch.written"), "written ",
        html(`span.${isRefused ? "bad" : "muted"}`, {}, story)),
      cache && html("div", { title: cache }, html("span.swatch.missed"), `simulated misses: ${misses}`, html("span.muted", {}, cache)));
  }
}
