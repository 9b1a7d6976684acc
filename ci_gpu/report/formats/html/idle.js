// A chart's strips of idle time: one for the periods, and below it one for the causes of their parts.

// An idle period, as "all GPUs idle for 5m00s" or "GPU 3 idle for 12m00s; other GPUs worked".
function describePeriod(period) {
  const others = period.others ? `; ${period.others}` : "";
  return `${period.who} idle for ${formatDuration(lengthOf(period))}${others}`;
}

// A part's cause with its busiest process, as "CPU (cicc)".
function withProcess({ cause, process }) {
  return process ? `${cause} (${process})` : cause;
}

// A part of an idle period, as "CPU (cicc), 1m15s".
function describePart(part) {
  return `${withProcess(part)}, ${formatDuration(lengthOf(part))}`;
}

class IdleStrips {
  // `periods` has the longest first, so a period that lies inside another is drawn over it.
  constructor(painter, periods, top) {
    this.painter = painter;
    this.periods = periods;
    this.parts = periods.flatMap((period) => period.parts);
    const jobWide = periods.filter((period) => period.isJobWide);
    this.longest = jobWide.length > 1 ? jobWide[0] : null;
    this.top = top;
    this.partsTop = top + STRIP + 1;
    this.bottom = top;
    if (periods.length > 0) this.bottom += STRIP + 3;
    if (this.parts.length > 0) this.bottom += STRIP + 1;
  }

  // Draws both strips.
  draw() {
    const { painter } = this;
    if (this.periods.length > 0) painter.sideLabel("idle", this.top + STRIP / 2);
    if (this.parts.length > 0) painter.sideLabel("cause", this.partsTop + STRIP / 2);
    for (const bar of painter.barsOf(this.periods)) {
      this.drawBar(bar, this.top, bar.span.isJobWide ? 0.32 : 0.15, (period) => this.textsOf(period));
    }
    for (const bar of painter.barsOf(this.parts)) {
      this.drawBar(bar, this.partsTop, 0.15, (part) => [describePart(part), withProcess(part), part.cause]);
    }
  }

  // The texts that a period's bar may have, the longest first.
  textsOf(period) {
    const rank = period === this.longest ? ", the longest" : "";
    const length = formatDuration(lengthOf(period));
    return [describePeriod(period) + rank, length + rank, length];
  }

  // Draws a bar, with the first of its `texts(span)` that fits.
  drawBar({ span, left, width }, top, alpha, texts) {
    const { painter } = this;
    const drawnWidth = Math.max(width - 1, 1);
    painter.box(left, top, drawnWidth, STRIP, "card");
    painter.box(left, top, drawnWidth, STRIP, "warning", alpha);
    if (width < LEAST_NAMED_WIDTH) return;
    const text = texts(span).find((candidate) => painter.fits(candidate, width));
    if (text) painter.drawName(text, left, width, top);
  }

  // The period or the part that a click at this time and height means, if any.
  spanAt(time, y) {
    const spans = y >= this.partsTop && this.parts.length > 0 ? this.parts : this.periods;
    return this.painter.within(spans.toReversed(), time)[0];
  }

  // The readout's lines for a time. `periods` are those to look in.
  describe(time, periods = this.periods) {
    const period = periods.findLast((candidate) => covers(candidate, time));
    if (!period) return [];
    const part = period.parts.findLast((candidate) => covers(candidate, time));
    const lines = [["Idle", describePeriod(period)]];
    if (part) lines.push(["Cause", describePart(part)]);
    return lines;
  }
}
