// All devices in one chart, a low row each: utilization as an area, and memory as a line.

class Overview extends Painter {
  row = 0; // the one that the readout is about

  constructor(canvas, scene) {
    super(canvas, scene);
    this.rowHeight = scene.devices.length > 16 ? 18 : matchMedia("(pointer: coarse)").matches ? 34 : 26;
    this.failures = scene.tests.filter(hasFailed);
    this.links = [...canvas.parentNode.querySelectorAll("a")];
    this.links.forEach((link, place) => {
      Object.assign(link.style, { top: `${this.rowTop(place)}px`, lineHeight: `${this.rowHeight}px` });
    });
    this.setBottom(this.rowTop(scene.devices.length));
  }

  rowTop(place) {
    return this.contentTop + place * this.rowHeight;
  }

  rowAt(y) {
    return clamp(Math.floor((y - this.contentTop) / this.rowHeight), 0, this.scene.devices.length - 1);
  }

  drawContent() {
    const height = this.rowHeight - 5, { scene, view } = this;
    for (const device of scene.devices) {
      const top = this.rowTop(device.place) + 3, plot = (key, options) => new Plot(this, device.steps, key, top, height, options);
      const isOpen = device.place === view.device;
      this.links[device.place].ariaCurrent = isOpen ? "true" : null;
      this.box(LEFT, top, this.width, height, isOpen ? "accent" : "line", isOpen ? 0.14 : 0.25);
      const load = plot("utilization", { colour: "utilization", full: 100 }).draw({ fill: 0.5, hasLine: false });
      plot("memory", { colour: "memory", full: device.fullBytes, isPeak: true }).draw({ fill: 0 });
      load.drawUnknown((time) => whyUnknown(device, scene, time));
      for (const { start } of device.faults) this.rule(start, "failure", 2, top, height);
    }
    for (const test of this.failures.filter((each) => view.shows(each))) {
      const [left, width] = this.extent(test, 3);
      for (const place of test.devices) this.box(left, this.rowTop(place) + 1, width, 4, "failure");
    }
  }

  targetAt(time, y) {
    return y < this.contentTop ? super.targetAt(time, y) : { gpu: this.rowAt(y), keepsView: true };
  }

  describe() {
    return describeDevice(this.scene.devices[this.row], this);
  }
}
