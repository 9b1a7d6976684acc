// One metric through time, a column of pixels at a time, so that drawing costs the same at any zoom.

class Plot {
  // `options` has the `colour`, the value that is `full`, and `isPeak` if a column shows its highest and not its mean.
  constructor(painter, steps, key, top, height, options) {
    Object.assign(this, { painter, steps, key, top, height, ...options });
    const count = Math.max(Math.ceil(painter.width - LEFT), 1), { view } = painter;
    this.values = new Float64Array(count).fill(-1);
    this.isPartial = new Uint8Array(count);
    const weights = new Float64Array(count), column = steps.columns[key] ?? [], scale = count / view.span;
    let knownUntil = 0;
    for (let place = steps.search(view.start); place < column.length && steps.starts[place] <= view.end; place++) {
      const value = column[place];
      if (value < 0) continue;
      const left = Math.max((steps.starts[place] - view.start) * scale, 0), right = (steps.ends[place] - view.start) * scale;
      const first = Math.min(Math.floor(left), count - 1), last = clamp(Math.ceil(right) - 1, first, count - 1);
      if (left > knownUntil || steps.partial[place]) this.isPartial.fill(1, first, steps.partial[place] ? last + 1 : first + 1);
      knownUntil = right;
      for (let x = first; x <= last; x++) {
        const weight = Math.max(Math.min(right, x + 1) - Math.max(left, x), 1e-9), before = this.values[x];
        weights[x] += weight;
        if (before < 0 || this.isPeak) this.values[x] = Math.max(before, value);
        else this.values[x] = before + ((value - before) * weight) / weights[x];
      }
    }
  }

  y(value) {
    return this.top + this.height * (1 - Math.min(value / (this.full || 1), 1));
  }

  // Each run of columns that pass the test, as its first and its end.
  *runs(passes) {
    for (let x = 0, first = null; x <= this.values.length; x++) {
      if (x < this.values.length && passes(x)) first ??= x;
      else if (first !== null) {
        yield [first, x];
        first = null;
      }
    }
  }

  // Everything without a value is hatched, and has its reason where there is room.
  drawUnknown(reasonAt) {
    const { painter, top, height, values } = this;
    for (const [first, end] of this.runs((x) => this.isPartial[x] && values[x] >= 0)) {
      painter.box(LEFT + first, top, end - first, height, "hatching", 0.35);
    }
    for (const [first, end] of this.runs((x) => values[x] < 0)) {
      painter.box(LEFT + first, top, end - first, height, "hatching", 0.6);
      if (!reasonAt || end - first < 60) continue;
      const reason = `unknown: ${reasonAt(painter.view.start + ((first + end) / 2 / values.length) * painter.view.span)}`;
      const text = painter.pen.measureText(reason).width + 12 < end - first ? reason : UNKNOWN;
      painter.tag(text, LEFT + (first + end) / 2, top + height / 2, "text");
    }
    return this;
  }

  draw({ fill = 0.2, hasLine = true } = {}) {
    const { pen, scene } = this.painter, area = new Path2D(), line = new Path2D(), base = this.top + this.height;
    for (const [first, end] of this.runs((x) => this.values[x] >= 0)) {
      area.moveTo(LEFT + first, base);
      line.moveTo(LEFT + first, this.y(this.values[first]));
      for (let x = first; x < end; x++) {
        const y = this.y(this.values[x]), from = x;
        while (x + 1 < end && this.values[x + 1] === this.values[from]) x++;
        for (const path of [area, line]) {
          path.lineTo(LEFT + from, y);
          path.lineTo(LEFT + x + 1, y);
        }
      }
      area.lineTo(LEFT + end, base);
    }
    pen.fillStyle = pen.strokeStyle = scene.palette[this.colour];
    pen.globalAlpha = fill;
    pen.fill(area);
    pen.globalAlpha = 1;
    if (hasLine) pen.stroke(line);
    return this;
  }

  drawAxes(name, fullText) {
    const { painter, top, height } = this;
    painter.sideLabel(fullText, top + 3);
    painter.sideLabel(name, top + height / 2 + 3, this.colour);
    for (const y of [top, top + height]) painter.box(LEFT, y, painter.width, 1, "line", 0.6);
    return this;
  }
}
