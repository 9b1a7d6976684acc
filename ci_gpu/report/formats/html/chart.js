// The full charts: one device's tests, utilization, memory and faults, and the job's use of its host.

const PLOT = 64, HOST_PLOT = 34, LANE = 16, MOST_LANES = 8;

class DeviceChart extends Painter {
  constructor(canvas, scene, device) {
    super(canvas, scene, Boolean(scene.idle.length || device.longestIdle));
    this.device = device;
    // Tests that were seen on no GPU have lanes of their own, so as not to pass for this one's.
    this.bars = [];
    this.ownLanes = this.addBars(scene.tests.filter((test) => test.devices.includes(device.place)), 0);
    const unplaced = scene.tests.filter((test) => !test.devices.length);
    this.lanes = this.ownLanes + this.addBars(unplaced, this.ownLanes, this.ownLanes ? 2 : MOST_LANES);
    this.utilizationTop = this.contentTop + this.lanes * LANE + SPACING;
    this.memoryTop = this.utilizationTop + PLOT + SPACING;
    this.setBottom(this.memoryTop + PLOT);
  }

  // Tests that ran at once go in different lanes, as far as there are lanes. Returns how many it took.
  addBars(tests, firstLane, mostLanes = MOST_LANES) {
    const ends = [];
    for (const test of tests) {
      let lane = ends.findIndex((end) => end <= test.start);
      if (lane < 0) lane = ends.length < mostLanes ? ends.length : ends.indexOf(Math.min(...ends));
      ends[lane] = test.end;
      this.bars.push({ test, lane: firstLane + lane });
    }
    return ends.length;
  }

  // Its own longest, if the other devices were at work for most of that.
  idleStretches() {
    const own = this.device.longestIdle, { idle } = this.scene;
    const sharedMs = (s) => Math.max(Math.min(s.end, own.end) - Math.max(s.start, own.start), 0);
    if (!own || idle.reduce((sum, s) => sum + sharedMs(s), 0) * 2 >= own.end - own.start) return idle;
    return [{ ...own, cause: "only this GPU" }, ...idle.filter((s) => !sharedMs(s))].sort(
      (a, b) => b.end - b.start - (a.end - a.start),
    );
  }

  drawContent() {
    const { device, scene } = this, reasonAt = (time) => whyUnknown(device, scene, time);
    const plot = (key, top, options) => new Plot(this, device.steps, key, top, PLOT, options);
    this.drawTests();
    const load = { colour: "utilization", full: 100 };
    plot(device.steps.columns.highest ? "highest" : "utilization", this.utilizationTop, { ...load, isPeak: true })
      .draw({ fill: 0.14, hasLine: false });
    plot("utilization", this.utilizationTop, load).drawAxes("util", "100%").draw().drawUnknown(reasonAt);
    const fullText = device.fullBytes ? formatSize(device.fullBytes).replace(".0", "") : "";
    const memory = plot("memory", this.memoryTop, { colour: "memory", full: device.fullBytes, isPeak: true });
    memory.drawAxes("memory", fullText).draw().drawUnknown(reasonAt);
    for (const { start: time } of device.faults.filter((fault) => this.view.shows(fault))) {
      this.rule(time, "failure", 1.5);
      this.pen.fill(new Path2D(`M${this.x(time) - 5} ${this.utilizationTop - 10}h11.5l-5.75 9z`));
    }
    if (this.view.test && this.view.shows(this.view.test)) this.markTest(this.view.test, memory);
  }

  // Tests that share a pixel are drawn once, but no failure is hidden.
  drawTests() {
    if (this.ownLanes) this.sideLabel("tests", this.contentTop + LANE / 2);
    if (this.lanes > this.ownLanes) this.sideLabel("unplaced", this.contentTop + (this.ownLanes + 0.5) * LANE);
    const drawnUntil = Array(this.lanes).fill(0), notable = [];
    for (const { test, lane } of this.bars) {
      if (!this.view.shows(test)) continue;
      if (hasFailed(test) || test === this.view.test) notable.push([test, lane]);
      else if (this.x(test.end) >= drawnUntil[lane]) drawnUntil[lane] = this.drawBar(test, lane, "muted", 0.22, drawnUntil[lane]);
    }
    drawnUntil.fill(0);
    for (const [test, lane] of notable) {
      if (test !== this.view.test && this.x(test.end) < drawnUntil[lane]) continue;
      drawnUntil[lane] = this.drawBar(test, lane, hasFailed(test) ? "failure" : "accent", 0.45, 0, 2);
    }
  }

  drawBar(test, lane, colour, alpha, from, least = 1) {
    const [start, width] = this.extent(test, least), top = this.contentTop + lane * LANE;
    const left = Math.max(Math.floor(start), from), right = Math.max(Math.floor(start + width), left + least);
    this.box(left, top, right - left - (width > 4), LANE - 1, colour, alpha);
    if (width >= 36) this.drawName(shortName(test.id), left, width, top, LANE - 1);
    return right;
  }

  // Its peak where it was read, and its need as a line, since a short test may have no reading.
  markTest(test, memory) {
    const { pen, scene, device } = this, [left, width] = this.extent(test, 6), texts = [];
    let x = left + width / 2, y = null;
    if (test.needBytes !== null && test.gpu === device.place) {
      y = memory.y(test.needBytes);
      this.box(left, y - 1, width, 2, "accent");
      texts.push(`need ${formatSize(test.needBytes)}`);
    }
    if (test.peakDevice === device.place && test.peakBytes !== null) {
      [x, y] = [clamp(this.x(test.start + test.peakAfter), LEFT, this.width), memory.y(test.peakBytes)];
      pen.fillStyle = scene.palette.accent;
      pen.fill(new Path2D(`M${x} ${y - 5}l5 5l-5 5l-5 -5z`));
      texts.unshift(`peak ${formatSize(test.peakBytes)}`);
    }
    if (y !== null) this.tag(texts.join(", "), x, y + (y - memory.top < 24 ? 16 : -14), "accent");
    this.canvas.ariaDescription = y === null ? null : `${test.id}: ${texts.join(", ")}`;
  }

  // A failure is drawn over its neighbours, so it is the one that is meant.
  targetAt(time, y) {
    const lane = Math.floor((y - this.contentTop) / LANE);
    const near = this.within(this.bars.filter((bar) => bar.lane === lane).map((bar) => bar.test), time);
    const test = near.find(hasFailed) ?? near[0];
    const [fault] = lane >= this.lanes ? this.within(this.device.faults, time) : [];
    const target = test ? { test: test.place } : fault ? { at: writeSpan(fault) } : super.targetAt(time, y);
    return target && { ...target, gpu: this.device.place };
  }

  describe() {
    return describeDevice(this.device, this);
  }
}

const HOST_METRICS = [
  { key: "cpu_cores", name: "CPU", label: "CPU", colour: "warning", format: formatCores, least: 1 },
  { key: "memory", name: "RAM", label: "Host memory", colour: "memory", format: formatSize, least: MIB, isPeak: true },
  { key: "disk_bytes_per_s", name: "disk", label: "Disk", colour: "accent", format: formatRate, least: MIB },
  { key: "network_bytes_per_s", name: "network", label: "Network", colour: "accent", format: formatRate, least: MIB },
  { key: "shared_network_bytes_per_s", name: "host net", label: "Shared network", colour: "muted", format: formatRate, least: MIB },
];

class HostChart extends Painter {
  constructor(canvas, scene) {
    super(canvas, scene);
    this.metrics = HOST_METRICS.filter(({ key }) => scene.host.columns[key]).map((metric) => (
      { ...metric, full: Math.max(scene.host.highest(metric.key), metric.least) }
    ));
    this.setBottom(this.contentTop + this.metrics.length * (HOST_PLOT + SPACING));
  }

  drawContent() {
    this.metrics.forEach(({ key, name, format, ...options }, place) => {
      const top = this.contentTop + SPACING + place * (HOST_PLOT + SPACING);
      new Plot(this, this.scene.host, key, top, HOST_PLOT, options).drawAxes(name, format(options.full)).draw().drawUnknown();
    });
  }

  targetAt(time, y) {
    const target = super.targetAt(time, y);
    return target && { ...target, gpu: "host" };
  }

  describe() {
    const { host } = this.scene, place = host.placeAt(this.view.cursor);
    const figures = this.metrics.map(({ key, label, format }) => [label, format(host.value(key, place))]);
    return [describeTime(host, place, this.view.cursor), ...figures, ...describeWork(this)];
  }
}
