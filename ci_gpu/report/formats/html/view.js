// The stretch of time that all charts show, and what is marked in it.

const SHORTEST_VIEW_MS = 100;
const TICK_STEPS_MS = [
  0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600,
].map((seconds) => seconds * 1000);

class View {
  start = 0;
  cursor = null;
  drag = null; // one that is under way
  test = null; // these three are what was chosen
  mark = null;
  device = null; // its place, or "host"

  constructor(duration) {
    this.end = this.duration = duration;
  }

  get span() {
    return this.end - this.start;
  }

  shows(span) {
    return span.end >= this.start && span.start <= this.end;
  }

  show(start, end) {
    const span = Math.min(Math.max(end - start, SHORTEST_VIEW_MS), this.duration);
    this.start = clamp((start + end - span) / 2, 0, this.duration - span);
    this.end = this.start + span;
    if (this.cursor !== null) this.cursor = clamp(this.cursor, this.start, this.end);
  }

  // With room on both sides, so that what came before and after shows too.
  showAround({ start, end }) {
    const margin = Math.max((end - start) / 2, end > start ? 2000 : 15_000);
    this.show(start - margin, end + margin);
  }

  get isZoomed() {
    return this.span < this.duration;
  }

  get selection() {
    return this.drag ?? this.mark ?? this.test;
  }

  zoom(factor) {
    const fixed = this.cursor ?? this.start + this.span / 2;
    this.show(fixed - (fixed - this.start) * factor, fixed + (this.end - fixed) * factor);
  }

  pan(ms) {
    this.show(this.start + ms, this.end + ms);
  }

  moveCursor(time) {
    const beyond = time - clamp(time, this.start, this.end);
    this.cursor = time;
    this.pan(beyond);
  }

  reset() {
    this.show(0, this.duration);
  }

  ticks(most) {
    const least = this.span / most;
    const step = TICK_STEPS_MS.find((ms) => ms >= least) ?? Math.ceil(least / 43_200_000) * 43_200_000;
    const decimals = step < 100 ? 2 : step < 1000 ? 1 : 0;
    const ticks = [];
    for (let time = Math.ceil(this.start / step) * step; time <= this.end; time += step) {
      ticks.push({ time, label: formatTime(time, decimals).replace(/m00s$/, "m").replace(/h00m$/, "h") });
    }
    return ticks;
  }
}
