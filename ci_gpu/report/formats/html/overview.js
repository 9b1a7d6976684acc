// All devices in one chart, with a short row for each: utilization as an area, and memory as a line.

// How many pixels high a device's row is. A finger needs more than a mouse.
function overviewRowHeight(deviceCount) {
  if (deviceCount > 16) return 18;
  return matchMedia("(pointer: coarse)").matches ? 34 : 26;
}

class Overview extends Painter {
  row = 0; // the index of the device that the readout is about

  constructor(canvas, scene) {
    super(canvas, scene);
    this.rowHeight = overviewRowHeight(scene.devices.length);
    this.failures = scene.tests.filter(hasFailed);
    // Each row's label is a link in the page, which lies over the canvas's margin.
    this.links = [...canvas.parentNode.querySelectorAll("a")];
    this.links.forEach((link, index) => {
      link.style.top = `${this.rowTop(index)}px`;
      link.style.lineHeight = `${this.rowHeight}px`;
    });
    this.setBottom(this.rowTop(scene.devices.length));
  }

  // Where a device's row begins.
  rowTop(index) {
    return this.contentTop + index * this.rowHeight;
  }

  // The index of the device whose row is nearest to a height.
  rowAt(y) {
    const index = Math.floor((y - this.contentTop) / this.rowHeight);
    return clamp(index, 0, this.scene.devices.length - 1);
  }

  // Draws the rows, and a red mark on each for its failed tests.
  drawContent() {
    for (const device of this.scene.devices) this.drawRow(device);
    for (const test of this.failures) {
      if (!this.view.shows(test)) continue;
      const [left, width] = this.extent(test, 3);
      for (const index of test.devices) this.box(left, this.rowTop(index) + 1, width, 4, "failure");
    }
  }

  // Draws one device's row. The open device's row is tinted, and so is the time in which it idled beside others.
  drawRow(device) {
    const top = this.rowTop(device.index) + 3;
    const height = this.rowHeight - 5;
    const isOpen = device.index === this.view.device;
    this.links[device.index].ariaCurrent = isOpen ? "true" : null;
    if (isOpen) this.box(LEFT, top, this.width, height, "accent", 0.14);
    else this.box(LEFT, top, this.width, height, "line", 0.25);
    const besideOthers = device.idle.filter((period) => !period.isJobWide);
    for (const { left, width } of this.barsOf(besideOthers)) {
      this.box(left, top, width, height, "card");
      this.box(left, top, width, height, "warning", 0.2);
    }
    const plotOf = (key, scale) => new Plot(this, device.steps, key, top, height, scale);
    const utilization = plotOf("utilization", { colour: "utilization", full: 100 });
    const memory = plotOf("memory", { colour: "memory", full: device.fullBytes, isPeak: true });
    utilization.draw({ fill: 0.5, hasLine: false });
    memory.draw({ fill: 0 });
    utilization.drawUnknown((time) => whyUnknown(device, this.scene, time));
    for (const fault of device.faults) this.rule(fault.start, "failure", 2, top, height);
  }

  // A click in a row opens its device, and leaves the view as it is.
  targetAt(time, y) {
    if (y < this.contentTop) return super.targetAt(time, y);
    return { gpu: this.rowAt(y), keepsView: true };
  }

  // The readout's lines.
  describe() {
    return describeDevice(this.scene.devices[this.row], this);
  }
}
