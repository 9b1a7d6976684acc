// Plots one metric over time. It is drawn one pixel column at a time, so the cost is the same at any zoom.

const LEAST_EXPLAINED_WIDTH = 60; // in pixels; a narrower unknown region has no room for its reason

class Plot {
  // `full` is the value at the top. With `isPeak` a column shows its highest value, and not its mean.
  constructor(painter, steps, key, top, height, { colour, full, isPeak = false }) {
    this.painter = painter;
    this.top = top;
    this.height = height;
    this.colour = colour;
    this.full = full || 1; // avoid dividing by 0 or null, which occur only if there is nothing above 0 to draw
    this.isPeak = isPeak;
    const count = Math.max(Math.ceil(painter.width - LEFT), 1);
    // Reusing the columns of the whole job saves going through all of its steps again after each zoom.
    const name = isPeak ? `peak ${key}` : `mean ${key}`;
    const whole = painter.view.isZoomed ? null : steps.wholePlots.get(name);
    if (whole?.values.length === count) {
      this.values = whole.values;
      this.isPartial = whole.isPartial;
      return;
    }
    // For each column of pixels:
    this.values = new Float64Array(count).fill(-1); // below 0 is unknown
    this.weights = new Float64Array(count); // how much of the column's width has a value
    this.isPartial = new Uint8Array(count); // 1 if part of the column's time is unknown
    this.fillColumns(steps, steps.columns[key] ?? []);
    if (!painter.view.isZoomed) steps.wholePlots.set(name, this);
  }

  // Spreads the steps that are in view over the columns.
  fillColumns(steps, stepValues) {
    const { view } = this.painter;
    const count = this.values.length;
    const columnsPerMs = count / view.span;
    let knownUntil = 0;
    for (let index = steps.search(view.start); index < stepValues.length; index++) {
      if (steps.starts[index] > view.end) break;
      const value = stepValues[index];
      if (value < 0) continue;
      const left = Math.max((steps.starts[index] - view.start) * columnsPerMs, 0);
      const right = (steps.ends[index] - view.start) * columnsPerMs;
      const first = Math.min(Math.floor(left), count - 1);
      const last = clamp(Math.ceil(right) - 1, first, count - 1);
      if (steps.partial[index]) this.isPartial.fill(1, first, last + 1);
      if (left > knownUntil) this.isPartial[first] = 1;
      knownUntil = right;
      for (let x = first; x <= last; x++) {
        const covered = Math.min(right, x + 1) - Math.max(left, x);
        this.addToColumn(x, value, Math.max(covered, 1e-9));
      }
    }
  }

  // Adds a value to a column's peak or weighted mean.
  addToColumn(x, value, weight) {
    const before = this.values[x];
    this.weights[x] += weight;
    if (before < 0 || this.isPeak) this.values[x] = Math.max(before, value);
    else this.values[x] = before + ((value - before) * weight) / this.weights[x];
  }

  // Converts a value to a y coordinate on the canvas.
  y(value) {
    return this.top + this.height * (1 - Math.min(value / this.full, 1));
  }

  // Yields [first, end) for each run of adjacent columns that satisfy `passes`.
  *runs(passes) {
    let first = null;
    for (let x = 0; x < this.values.length; x++) {
      if (passes(x)) {
        first ??= x;
      } else if (first !== null) {
        yield [first, x];
        first = null;
      }
    }
    if (first !== null) yield [first, this.values.length];
  }

  // Draws the known values as an area with this opacity, and as a line along its top.
  draw({ fill = 0.2, hasLine = true } = {}) {
    const { pen, scene } = this.painter;
    const runs = [...this.runs((x) => this.values[x] >= 0)];
    pen.fillStyle = scene.palette[this.colour];
    pen.strokeStyle = scene.palette[this.colour];
    if (fill > 0) {
      pen.globalAlpha = fill;
      pen.fill(this.area(runs));
      pen.globalAlpha = 1;
    }
    if (hasLine) pen.stroke(this.line(runs));
  }

  // The path around the area below these runs of columns.
  area(runs) {
    const path = new Path2D();
    const base = this.top + this.height;
    for (const [first, end] of runs) {
      path.moveTo(LEFT + first, base);
      this.trace(path, first, end);
      path.lineTo(LEFT + end, base);
    }
    return path;
  }

  // The path along the top of these runs of columns.
  line(runs) {
    const path = new Path2D();
    for (const [first, end] of runs) {
      path.moveTo(LEFT + first, this.y(this.values[first]));
      this.trace(path, first, end);
    }
    return path;
  }

  // Extends a path along the columns from `first` to `end`, with one horizontal segment per run of equal values.
  trace(path, first, end) {
    let left = first;
    while (left < end) {
      const value = this.values[left];
      let right = left + 1;
      while (right < end && this.values[right] === value) right++;
      path.lineTo(LEFT + left, this.y(value));
      path.lineTo(LEFT + right, this.y(value));
      left = right;
    }
  }

  // Hatches unknown time, and lightly hatches partly unknown time. `reasonAt(time)` says why a time is unknown.
  drawUnknown(reasonAt) {
    const { painter, top, height, values } = this;
    for (const [first, end] of this.runs((x) => this.isPartial[x] && values[x] >= 0)) {
      painter.box(LEFT + first, top, end - first, height, "hatching", 0.35);
    }
    for (const [first, end] of this.runs((x) => values[x] < 0)) {
      painter.box(LEFT + first, top, end - first, height, "hatching", 0.6);
      if (reasonAt && end - first >= LEAST_EXPLAINED_WIDTH) this.explain(first, end, reasonAt);
    }
  }

  // Labels a range of columns as unknown, adding the reason if there is room.
  explain(first, end, reasonAt) {
    const { painter } = this;
    const middle = (first + end) / 2;
    const time = painter.view.start + (middle / this.values.length) * painter.view.span;
    const reason = `${UNKNOWN}: ${reasonAt(time)}`;
    const fits = painter.textWidth(reason) + 12 < end - first;
    painter.tag(fits ? reason : UNKNOWN, LEFT + middle, this.top + this.height / 2, "text");
  }

  // Draws the metric's name and its top value in the margin, and a line above and below.
  drawAxes(name, fullText) {
    const { painter, top, height } = this;
    painter.sideLabel(fullText, top + 3);
    painter.sideLabel(name, top + height / 2 + 3, this.colour);
    painter.box(LEFT, top, painter.width, 1, "line", 0.6);
    painter.box(LEFT, top + height, painter.width, 1, "line", 0.6);
  }
}
