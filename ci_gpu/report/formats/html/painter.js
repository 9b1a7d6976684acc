// A canvas with the view's time along it, and what every chart has: its axis, and the bars above it.

const LEFT = 62, STRIP = 18, SPACING = 12, AXIS = 20;
const REACH_PX = 6;

function readPalette() {
  const probe = document.body.appendChild(element("i"));
  const palette = { font: `11px ${getComputedStyle(probe).fontFamily}` };
  for (const name of ["card", "line", "text", "muted", "utilization", "memory", "failure", "warning", "accent"]) {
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

class Painter {
  // `scene` is what all charts share. A subclass calls `setBottom`, and has `drawContent` and `describe`.
  constructor(canvas, scene, hasIdleStrip = scene.idle.length > 0) {
    Object.assign(this, { canvas, scene, view: scene.view, pen: canvas.getContext("2d"), hasIdleStrip });
    this.idleTop = scene.phases.length ? STRIP + 3 : 0;
    this.contentTop = this.idleTop + (hasIdleStrip ? STRIP + 3 : 0);
  }

  setBottom(bottom) {
    this.bottom = bottom;
    this.canvas.style.height = `${bottom + AXIS}px`;
  }

  get isShown() {
    return this.canvas.clientWidth > 0;
  }

  draw() {
    const { canvas, pen, view, scene } = this, width = canvas.clientWidth;
    const inputs = [view.start, view.end, view.test, view.mark, view.device, width, devicePixelRatio, scene.palette];
    if (!width || inputs.every((input, place) => input === this.drawnFrom?.[place])) return;
    Object.assign(this, { drawnFrom: inputs, width });
    canvas.width = Math.ceil(width * devicePixelRatio);
    canvas.height = Math.ceil((this.bottom + AXIS) * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: scene.palette.font, textBaseline: "middle" });
    this.drawAxis();
    this.drawPhases();
    if (this.hasIdleStrip) this.drawIdle();
    this.drawContent();
    for (const time of scene.runStarts) this.rule(time, "muted", 2);
    if (view.mark) for (const time of [view.mark.start, view.mark.end]) this.rule(time, "accent", 1.5);
  }

  drawAxis() {
    for (const { time, label } of this.view.ticks((this.width - LEFT) / 90)) {
      const x = Math.round(this.x(time)), half = this.pen.measureText(label).width / 2;
      this.box(x, this.bottom, 1, 5, "line");
      this.label(label, Math.min(x, this.width - half), this.bottom + 13, "center");
    }
  }

  drawPhases() {
    if (this.scene.phases.length) this.sideLabel("phases", STRIP / 2);
    let drawnUntil = 0;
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

  // The longest comes first.
  idleStretches() {
    return this.scene.idle;
  }

  drawIdle() {
    this.sideLabel("idle", this.idleTop + STRIP / 2);
    this.idleStretches().forEach((stretch, place) => {
      if (!this.view.shows(stretch)) return;
      const [left, width] = this.extent(stretch, place ? 1 : 3), name = describeIdle(stretch);
      this.box(left, this.idleTop, Math.max(width - 1, 1), STRIP, "warning", place ? 0.15 : 0.3);
      if (!place) this.box(left, this.idleTop + STRIP - 2, Math.max(width - 1, 2), 2, "warning");
      this.drawName(place ? name : `${name}, the longest`, left, width, this.idleTop);
    });
  }

  x(time) {
    return LEFT + ((time - this.view.start) / this.view.span) * (this.width - LEFT);
  }

  timeAt(clientX) {
    const { left, width } = this.canvas.getBoundingClientRect();
    return this.view.start + clamp((clientX - left - LEFT) / (width - LEFT), 0, 1) * this.view.span;
  }

  // The left and the width of a span of time, in pixels. However short, it stays visible.
  extent({ start, end }, least = 1) {
    const left = clamp(this.x(start), LEFT, this.width - least);
    return [left, Math.max(Math.min(this.x(end), this.width) - left, least)];
  }

  // Those near enough to be pointed at, the nearest first. A short one is drawn wider than its time.
  within(spans, time) {
    const reach = (REACH_PX * this.view.span) / (this.width - LEFT);
    return spans.filter((span) => distance(span, time) <= reach).sort((a, b) => distance(a, time) - distance(b, time));
  }

  // What a click at this height leads to.
  targetAt(time, y) {
    const spans = y < this.idleTop ? this.scene.phases : y < this.contentTop ? this.idleStretches() : [];
    const [span] = this.within(spans, time);
    return span ? { at: writeSpan(span) } : null;
  }

  box(left, top, width, height, colour, alpha = 1) {
    const { pen } = this;
    pen.fillStyle = this.scene.palette[colour];
    pen.globalAlpha = alpha;
    pen.fillRect(left, top, width, height);
    pen.globalAlpha = 1;
  }

  rule(time, colour, least, top = 0, height = this.bottom) {
    const moment = { start: time, end: time }, [left, width] = this.extent(moment, least);
    if (this.view.shows(moment)) this.box(left, top, width, height, colour);
  }

  label(text, x, y, align, colour = "muted") {
    Object.assign(this.pen, { fillStyle: this.scene.palette[colour], textAlign: align });
    this.pen.fillText(text, x, y);
  }

  // On a ground of its own, since it lies over a plot.
  tag(text, x, y, colour) {
    const width = this.pen.measureText(text).width + 8, left = clamp(x - width / 2, LEFT, this.width - width);
    this.box(left, y - 7, width, 14, "card", 0.9);
    this.label(text, left + 4, y + 1, "left", colour);
  }

  sideLabel(text, y, colour) {
    this.label(text, LEFT - 7, y, "right", colour);
  }

  // A name that does not fit its bar keeps its start.
  drawName(name, left, width, top, height = STRIP) {
    if (width < 36) return;
    const fits = Math.floor(((width - 12) / this.pen.measureText(name).width) * name.length);
    const shown = fits < name.length ? `${name.slice(0, fits - 1)}…` : name;
    if (fits >= Math.min(4, name.length)) this.label(shown, left + 5, top + height / 2 + 1, "left", "text");
  }
}

function describeIdle({ cause, process, start, end }) {
  return `${cause}${process ? ` (${process})` : ""}, ${formatDuration(end - start)}`;
}
