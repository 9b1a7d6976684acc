// The span of time that all charts show, and what is chosen in it.

const SHORTEST_VIEW_MS = 100;
const HALF_DAY_MS = 43_200_000;
const TICK_STEPS_MS = [
  0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600,
].map((seconds) => seconds * 1000);

class View {
  start = 0;
  cursor = null; // the time that the readout is about
  drag = null; // the span that is being dragged over
  // What is chosen:
  test = null;
  mark = null; // a span, such as a phase or a fault
  device = null; // its index, or "host"

  constructor(duration) {
    this.duration = duration;
    this.end = duration;
  }

  // How much time is in view.
  get span() {
    return this.end - this.start;
  }

  // The time in the middle of the view.
  get middle() {
    return this.start + this.span / 2;
  }

  // Whether less than the whole job is in view.
  get isZoomed() {
    return this.span < this.duration;
  }

  // The span that the charts shade, if any.
  get selection() {
    return this.drag ?? this.period ?? this.test ?? this.mark;
  }

  // The chosen span, if it is a length of time and not a moment.
  get period() {
    return this.mark && lengthOf(this.mark) > 0 ? this.mark : null;
  }

  // Whether any part of a span is in view.
  shows(span) {
    return span.end >= this.start && span.start <= this.end;
  }

  // Moves the view to these times, as nearly as the job's start and end allow.
  show(start, end) {
    const span = clamp(end - start, SHORTEST_VIEW_MS, this.duration);
    this.start = clamp((start + end - span) / 2, 0, this.duration - span);
    this.end = this.start + span;
    this.keepCursorInView();
  }

  // Shows a span with a margin on both sides, for context.
  showAround({ start, end }) {
    const leastMargin = end > start ? 2000 : 15_000;
    const margin = Math.max((end - start) / 2, leastMargin);
    this.show(start - margin, end + margin);
  }

  // Shows the whole job, and lets go of a chosen period.
  reset() {
    if (this.period) this.mark = null;
    this.show(0, this.duration);
  }

  // Scales the visible duration by `factor`, around the cursor or else around the middle.
  zoom(factor) {
    const fixed = this.cursor ?? this.middle;
    this.show(fixed - (fixed - this.start) * factor, fixed + (this.end - fixed) * factor);
  }

  // Moves the view later, or earlier if `ms` is negative.
  pan(ms) {
    this.show(this.start + ms, this.end + ms);
  }

  // Moves the cursor, and pans the view if the cursor would leave it.
  moveCursor(time) {
    const beyondEdge = time - clamp(time, this.start, this.end);
    this.cursor = time;
    this.pan(beyondEdge);
  }

  // Brings a cursor that is out of view to the nearer edge.
  keepCursorInView() {
    if (this.cursor !== null) this.cursor = clamp(this.cursor, this.start, this.end);
  }

  // Returns up to about `most` axis ticks at round times, each with its label.
  ticks(most) {
    const step = tickStep(this.span / most);
    const ticks = [];
    for (let time = Math.ceil(this.start / step) * step; time <= this.end; time += step) {
      ticks.push({ time, label: tickLabel(time, step) });
    }
    return ticks;
  }
}

// The smallest round tick interval that is at least `leastMs`.
function tickStep(leastMs) {
  return TICK_STEPS_MS.find((ms) => ms >= leastMs) ?? Math.ceil(leastMs / HALF_DAY_MS) * HALF_DAY_MS;
}

// A tick's time, with the decimals that its step needs, and without zero seconds or minutes at its end.
function tickLabel(time, step) {
  let decimals = 0;
  if (step < 1000) decimals = 1;
  if (step < 100) decimals = 2;
  return formatTime(time, decimals).replace(/m00s$/, "m").replace(/h00m$/, "h");
}
