// What all charts share: a canvas that spans the view's time, the time axis, and the strips above the content.

// In pixels.
const LEFT = 62; // the margin for labels
const STRIP = 18; // the height of a strip
const SPACING = 12;
const AXIS = 20;
const TICK_SPACING = 90;
const LEAST_NAMED_WIDTH = 36; // a narrower bar has no room for a name
const NAME_PADDING = 8;
const REACH_PX = 6; // how near the pointer must come to a bar

const COLOURS = ["card", "line", "text", "muted", "utilization", "memory", "failure", "warning", "accent"];

// Reads the theme's colours and font from the style sheet, and makes the hatching that marks unknown time.
function readPalette() {
  const probe = document.body.appendChild(element("i"));
  const palette = { font: `11px ${getComputedStyle(probe).fontFamily}` };
  for (const name of COLOURS) {
    probe.style.color = `var(--${name})`;
    palette[name] = getComputedStyle(probe).color;
  }
  probe.remove();
  const tile = new OffscreenCanvas(6, 6).getContext("2d");
  tile.strokeStyle = palette.muted;
  tile.stroke(new Path2D("M-1 7L7 -1M-1 1L1 -1M5 7L7 5"));
  palette.hatching = tile.createPattern(tile.canvas, "repeat");
  return palette;
}

// The base class of every chart. A subclass calls `setBottom`, and implements `drawContent` and `describe`.
class Painter {
  drawnFrom = []; // the inputs of the last draw, used to skip redundant redraws

  // `idlePeriods` are those that the chart shows. By default they are the ones in which no device worked.
  constructor(canvas, scene, idlePeriods = scene.idle.filter((period) => period.isJobWide)) {
    this.canvas = canvas;
    this.scene = scene;
    this.view = scene.view;
    this.pen = canvas.getContext("2d");
    this.idle = new IdleStrips(this, idlePeriods, scene.phases.length > 0 ? STRIP + 3 : 0);
    this.contentTop = this.idle.bottom;
  }

  // Sets where the content ends and the axis begins, and with that the canvas's height.
  setBottom(bottom) {
    this.bottom = bottom;
    this.canvas.style.height = `${bottom + AXIS}px`;
  }

  // Whether the canvas is visible. A device's canvas is hidden unless the device is open.
  get isShown() {
    return this.canvas.clientWidth > 0;
  }

  // Draws the whole chart, unless nothing has changed since the last time.
  draw() {
    const { view, scene } = this;
    const width = this.canvas.clientWidth;
    const inputs = [view.start, view.end, view.test, view.mark, view.device, width, devicePixelRatio, scene.palette];
    const isUnchanged = inputs.every((input, index) => input === this.drawnFrom[index]);
    if (width === 0 || isUnchanged) return;
    this.drawnFrom = inputs;
    this.clear(width);
    this.drawAxis();
    this.drawPhases();
    this.idle.draw();
    this.drawContent();
    for (const time of scene.runStarts) this.rule(time, "muted", 2);
    if (view.mark) {
      this.rule(view.mark.start, "accent", 1.5);
      this.rule(view.mark.end, "accent", 1.5);
    }
  }

  // Empties the canvas, and sizes it so that it is sharp on this screen.
  clear(width) {
    const { canvas, pen } = this;
    this.width = width;
    canvas.width = Math.ceil(width * devicePixelRatio);
    canvas.height = Math.ceil((this.bottom + AXIS) * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = this.scene.palette.font;
    pen.textBaseline = "middle";
  }

  // Draws the ticks of time below the content.
  drawAxis() {
    for (const { time, label } of this.view.ticks((this.width - LEFT) / TICK_SPACING)) {
      const x = Math.round(this.x(time));
      const rightmost = this.width - this.textWidth(label) / 2;
      this.box(x, this.bottom, 1, 5, "line");
      this.label(label, Math.min(x, rightmost), this.bottom + 13, "center");
    }
  }

  // Draws a bar for each phase, and a vertical line at the start of each wide phase.
  drawPhases() {
    if (this.scene.phases.length > 0) this.sideLabel("phases", STRIP / 2);
    let drawnUntil = 0; // phases that share a pixel are drawn once
    for (const phase of this.scene.phases) {
      if (!this.view.shows(phase) || this.x(phase.end) < drawnUntil) continue;
      const [left, width] = this.extent(phase);
      this.box(left, 0, Math.max(width - 2, 1), STRIP, "accent", 0.15);
      drawnUntil = left + width;
      if (width < 12) continue;
      if (phase.start >= this.view.start) this.box(Math.round(left), 0, 1, this.bottom, "accent", 0.3);
      this.drawName(phase.name, left, width, 0);
    }
  }

  // Converts a time to an x coordinate on the canvas.
  x(time) {
    return LEFT + ((time - this.view.start) / this.view.span) * (this.width - LEFT);
  }

  // The time under the pointer.
  timeAt(clientX) {
    const { left, width } = this.canvas.getBoundingClientRect();
    const share = clamp((clientX - left - LEFT) / (width - LEFT), 0, 1);
    return this.view.start + share * this.view.span;
  }

  // Returns a span's left edge and width, in pixels. The width is at least `leastWidth`, so the span stays visible.
  extent({ start, end }, leastWidth = 1) {
    const left = clamp(this.x(start), LEFT, this.width - leastWidth);
    const right = Math.min(this.x(end), this.width);
    return [left, Math.max(right - left, leastWidth)];
  }

  // Returns a bar for each span in view. Spans under a pixel wide share one bar in each pixel, which saves painting
  // tens of thousands of bars over one another when a long job is in view.
  barsOf(spans) {
    const bars = [];
    const isTaken = new Uint8Array(this.width + 1);
    for (const span of spans) {
      if (!this.view.shows(span)) continue;
      const [left, width] = this.extent(span);
      const pixel = Math.round(left);
      if (width > 1) {
        bars.push({ span, left, width });
      } else if (!isTaken[pixel]) {
        isTaken[pixel] = 1;
        bars.push({ span, left: pixel, width });
      }
    }
    return bars;
  }

  // The spans that are near enough to a time to be pointed at, the nearest first.
  within(spans, time) {
    const reachMs = (REACH_PX * this.view.span) / (this.width - LEFT);
    const near = spans.filter((span) => distance(span, time) <= reachMs);
    return near.sort((first, second) => distance(first, time) - distance(second, time));
  }

  // Returns the target of a click at this time and y coordinate, as address fields, or null if there is none.
  targetAt(time, y) {
    if (y >= this.contentTop) return null;
    const nearest = y < this.idle.top ? this.within(this.scene.phases, time)[0] : this.idle.spanAt(time, y);
    return nearest ? { at: writeSpan(nearest) } : null;
  }

  // How many pixels wide a text is.
  textWidth(text) {
    return this.pen.measureText(text).width;
  }

  // Whether a name fits whole into a bar of this width.
  fits(name, width) {
    return this.textWidth(name) <= width - NAME_PADDING;
  }

  // Fills a rectangle with one of the palette's colours.
  box(left, top, width, height, colour, alpha = 1) {
    const { pen } = this;
    pen.fillStyle = this.scene.palette[colour];
    pen.globalAlpha = alpha;
    pen.fillRect(left, top, width, height);
    pen.globalAlpha = 1;
  }

  // Fills a shape, which is given as an SVG path.
  shape(path, colour) {
    this.pen.fillStyle = this.scene.palette[colour];
    this.pen.fill(new Path2D(path));
  }

  // Draws a vertical line at a time, if that is in view.
  rule(time, colour, thickness, top = 0, height = this.bottom) {
    if (!this.view.shows(moment(time))) return;
    const [left, width] = this.extent(moment(time), thickness);
    this.box(left, top, width, height, colour);
  }

  // Draws text.
  label(text, x, y, align, colour = "muted") {
    this.pen.fillStyle = this.scene.palette[colour];
    this.pen.textAlign = align;
    this.pen.fillText(text, x, y);
  }

  // Draws text on its own background, so that it is readable over a plot.
  tag(text, x, y, colour) {
    const width = this.textWidth(text) + 8;
    const left = clamp(x - width / 2, LEFT, this.width - width);
    this.box(left, y - 7, width, 14, "card", 0.9);
    this.label(text, left + 4, y + 1, "left", colour);
  }

  // Draws text in the left margin.
  sideLabel(text, y, colour) {
    this.label(text, LEFT - 7, y, "right", colour);
  }

  // Draws a name in its bar. A long name is truncated, or omitted if too little of it would fit.
  drawName(name, left, width, top, height = STRIP) {
    if (width < LEAST_NAMED_WIDTH) return;
    const fittingLength = Math.floor(((width - NAME_PADDING) / this.textWidth(name)) * name.length);
    if (fittingLength < Math.min(4, name.length)) return;
    const shown = fittingLength < name.length ? `${name.slice(0, fittingLength - 1)}…` : name;
    this.label(shown, left + 5, top + height / 2 + 1, "left", "text");
  }
}
