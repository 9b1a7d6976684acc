// The full charts: one for a device, and one for the job's use of its host.

// Heights, in pixels.
const PLOT = 64;
const HOST_PLOT = 34;
const LANE = 16;

const MOST_LANES = 8;
const MOST_UNPLACED_LANES = 2; // the limit for tests seen on no GPU, if the device also has its own tests

// One device's tests, utilization, memory and faults.
class DeviceChart extends Painter {
  bars = []; // each test, with its lane

  constructor(canvas, scene, device) {
    super(canvas, scene, device.idle);
    this.device = device;
    const ownTests = scene.tests.filter((test) => test.devices.includes(device.index));
    this.ownLanes = this.addBars(ownTests, 0, MOST_LANES);
    // Tests that were seen on no GPU get separate lanes, so that they are not mistaken for this device's tests.
    const unplacedTests = scene.tests.filter((test) => test.devices.length === 0);
    byId("unplaced").hidden = unplacedTests.length === 0;
    const mostLanes = this.ownLanes > 0 ? MOST_UNPLACED_LANES : MOST_LANES;
    this.lanes = this.ownLanes + this.addBars(unplacedTests, this.ownLanes, mostLanes);
    this.utilizationTop = this.contentTop + this.lanes * LANE + SPACING;
    this.memoryTop = this.utilizationTop + PLOT + SPACING;
    this.setBottom(this.memoryTop + PLOT);
  }

  // Assigns concurrent tests to different lanes, up to `mostLanes`. Returns the number of lanes used.
  addBars(tests, firstLane, mostLanes) {
    const laneEnds = [];
    for (const test of tests) {
      let lane = laneEnds.findIndex((end) => end <= test.start);
      if (lane < 0) {
        const hasSpareLane = laneEnds.length < mostLanes;
        lane = hasSpareLane ? laneEnds.length : laneEnds.indexOf(Math.min(...laneEnds));
      }
      laneEnds[lane] = test.end;
      this.bars.push({ test, lane: firstLane + lane });
    }
    return laneEnds.length;
  }

  // Draws everything between the strips and the axis.
  drawContent() {
    const { device, scene, view } = this;
    const reasonAt = (time) => whyUnknown(device, scene, time);
    this.drawTests();
    this.drawUtilization(reasonAt);
    const memoryPlot = this.drawMemory(reasonAt);
    this.drawFaults();
    if (view.test && view.shows(view.test)) this.markTest(view.test, memoryPlot);
  }

  // Draws the mean utilization over a paler area that shows the peak utilization.
  drawUtilization(reasonAt) {
    const { steps } = this.device;
    const scale = { colour: "utilization", full: 100 };
    const highestKey = steps.columns.highest ? "highest" : "utilization";
    const highest = new Plot(this, steps, highestKey, this.utilizationTop, PLOT, { ...scale, isPeak: true });
    highest.draw({ fill: 0.14, hasLine: false });
    const mean = new Plot(this, steps, "utilization", this.utilizationTop, PLOT, scale);
    mean.drawAxes("util", "100%");
    mean.draw();
    mean.drawUnknown(reasonAt);
  }

  // Draws the used memory, and returns its plot.
  drawMemory(reasonAt) {
    const { steps, fullBytes } = this.device;
    const scale = { colour: "memory", full: fullBytes, isPeak: true };
    const plot = new Plot(this, steps, "memory", this.memoryTop, PLOT, scale);
    plot.drawAxes("memory", fullBytes ? formatSize(fullBytes).replace(".0", "") : "");
    plot.draw();
    plot.drawUnknown(reasonAt);
    return plot;
  }

  // Draws each fault as a line with a triangle on it.
  drawFaults() {
    for (const fault of this.device.faults) {
      if (!this.view.shows(fault)) continue;
      this.rule(fault.start, "failure", 1.5);
      this.shape(`M${this.x(fault.start) - 5} ${this.utilizationTop - 10}h11.5l-5.75 9z`, "failure");
    }
  }

  // Draws the lanes of tests. Failures and the chosen test come last, so that no other bar hides them.
  drawTests() {
    if (this.ownLanes > 0) this.sideLabel("tests", this.contentTop + LANE / 2);
    if (this.lanes > this.ownLanes) this.sideLabel("unplaced", this.contentTop + (this.ownLanes + 0.5) * LANE);
    const ordinary = [];
    const notable = [];
    for (const bar of this.bars) {
      if (!this.view.shows(bar.test)) continue;
      if (hasFailed(bar.test) || bar.test === this.view.test) notable.push(bar);
      else ordinary.push(bar);
    }
    this.drawOrdinaryBars(ordinary);
    this.drawNotableBars(notable);
  }

  // Draws the grey bars. Bars that share a pixel are drawn only once.
  drawOrdinaryBars(bars) {
    const drawnUntil = Array(this.lanes).fill(0);
    for (const bar of bars) {
      const leftmost = drawnUntil[bar.lane];
      if (this.x(bar.test.end) < leftmost) continue;
      drawnUntil[bar.lane] = this.drawBar(bar, { colour: "muted", alpha: 0.22, leftmost, leastWidth: 1 });
    }
  }

  // Draws the bars of failed tests, once per pixel, and always draws the bar of the selected test.
  drawNotableBars(bars) {
    const drawnUntil = Array(this.lanes).fill(0);
    for (const bar of bars) {
      const isCovered = this.x(bar.test.end) < drawnUntil[bar.lane];
      if (isCovered && bar.test !== this.view.test) continue;
      const colour = hasFailed(bar.test) ? "failure" : "accent";
      drawnUntil[bar.lane] = this.drawBar(bar, { colour, alpha: 0.45, leftmost: 0, leastWidth: 2 });
    }
  }

  // Draws one test's bar on whole pixels, and returns its right edge.
  drawBar({ test, lane }, { colour, alpha, leftmost, leastWidth }) {
    const [start, width] = this.extent(test, leastWidth);
    const top = this.contentTop + lane * LANE;
    const left = Math.max(Math.floor(start), leftmost);
    const right = Math.max(Math.floor(start + width), left + leastWidth);
    const spaceAfter = width > 4 ? 1 : 0;
    this.box(left, top, right - left - spaceAfter, LANE - 1, colour, alpha);
    if (width >= LEAST_NAMED_WIDTH) this.drawName(shortName(test.id), left, width, top, LANE - 1);
    return right;
  }

  // Marks a test's need with a line, since a short test may have no reading. Marks its peak, if read, with a diamond.
  markTest(test, memoryPlot) {
    const [left, width] = this.extent(test, 6);
    const texts = [];
    let x = left + width / 2;
    let y = null;
    const needBytes = test.needOnGpu ?? test.memory_need_bytes;
    if (needBytes !== null && test.gpu === this.device.index) {
      y = memoryPlot.y(needBytes);
      this.box(left, y - 1, width, 2, "accent");
      texts.push(`need ${formatSize(needBytes)}`);
    }
    if (test.memory_peak_bytes !== null && test.peakDevice === this.device.index) {
      x = clamp(this.x(test.start + test.peakAfter), LEFT, this.width);
      y = memoryPlot.y(test.memory_peak_bytes);
      this.shape(`M${x} ${y - 5}l5 5l-5 5l-5 -5z`, "accent"); // a diamond
      texts.unshift(`peak ${formatSize(test.memory_peak_bytes)}`);
    }
    if (y === null) {
      this.canvas.ariaDescription = null;
      return;
    }
    const hasRoomAbove = y - memoryPlot.top >= 24;
    this.tag(texts.join(", "), x, hasRoomAbove ? y - 14 : y + 16, "accent");
    this.canvas.ariaDescription = `${test.id}: ${texts.join(", ")}`;
  }

  // Returns the target of a click: a test in the lanes, a fault in the plots, or a phase or idle time in the strips.
  targetAt(time, y) {
    const gpu = this.device.index;
    const lane = Math.floor((y - this.contentTop) / LANE);
    if (lane >= this.lanes) {
      const [fault] = this.within(this.device.faults, time);
      return fault ? { at: writeSpan(fault), gpu } : null;
    }
    if (lane >= 0) {
      const test = this.testAt(time, lane);
      return test ? { test: test.index, gpu } : null;
    }
    const target = super.targetAt(time, y);
    return target ? { ...target, gpu } : null;
  }

  // The test under the pointer, if any. Failed tests are drawn on top, so they take precedence.
  testAt(time, lane) {
    const tests = this.bars.filter((bar) => bar.lane === lane).map((bar) => bar.test);
    const near = this.within(tests, time);
    return near.find(hasFailed) ?? near[0];
  }

  // The readout's lines.
  describe() {
    return describeDevice(this.device, this);
  }
}

// `name` appears in the chart's margin, and `label` in the readout. `leastFull` is the minimum value at a plot's top.
const HOST_METRICS = [
  { key: "cpu_cores", name: "CPU", label: "CPU", colour: "warning", unit: "cores", leastFull: 1 },
  { key: "memory", name: "RAM", label: "Host memory", colour: "memory", unit: "B", leastFull: MIB, isPeak: true },
  { key: "disk_bytes_per_s", name: "disk", label: "Disk", colour: "accent", unit: "B/s", leastFull: MIB },
  { key: "network_bytes_per_s", name: "network", label: "Network", colour: "accent", unit: "B/s", leastFull: MIB },
  {
    key: "shared_network_bytes_per_s",
    name: "host net",
    label: "Shared network",
    colour: "muted",
    unit: "B/s",
    leastFull: MIB,
  },
];

// The job's use of its host, with a short plot for each metric that was read.
class HostChart extends Painter {
  metrics = [];

  constructor(canvas, scene) {
    super(canvas, scene);
    for (const metric of HOST_METRICS) {
      if (!scene.host.columns[metric.key]) continue;
      const full = Math.max(scene.host.highest(metric.key), metric.leastFull);
      const label = metric.key === "memory" ? canvas.closest("#host").dataset.memoryTitle : metric.label;
      this.metrics.push({ ...metric, label, full });
    }
    this.setBottom(this.contentTop + this.metrics.length * (HOST_PLOT + SPACING));
  }

  // Draws the plots, one below another.
  drawContent() {
    this.metrics.forEach((metric, index) => {
      const top = this.contentTop + SPACING + index * (HOST_PLOT + SPACING);
      const plot = new Plot(this, this.scene.host, metric.key, top, HOST_PLOT, metric);
      plot.drawAxes(metric.name, formatAmount(metric.full, metric.unit));
      plot.draw();
      plot.drawUnknown();
    });
  }

  // Returns the target of a click in the strips, keeping the host's chart selected.
  targetAt(time, y) {
    const target = super.targetAt(time, y);
    return target ? { ...target, gpu: "host" } : null;
  }

  // The readout's lines.
  describe() {
    const steps = this.scene.host;
    const index = steps.indexAt(this.view.cursor);
    const figures = this.metrics.map(({ key, label, unit }) => [label, formatAmount(steps.value(key, index), unit)]);
    return [describeTime(steps, index, this.view.cursor), ...figures, ...describeWork(this)];
  }
}
