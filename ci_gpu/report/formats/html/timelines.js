// Coordinates the charts: which are open, which one has the readout, and when they are redrawn.

// The view's movements, by the names used in the buttons' `data-move` and in the key bindings.
const MOVES = {
  in: (view) => view.zoom(0.5),
  out: (view) => view.zoom(2),
  earlier: (view) => view.pan(-view.span / 4),
  later: (view) => view.pan(view.span / 4),
  reset: (view) => view.reset(),
};

// The canvas of the card with this id.
function canvasIn(cardId) {
  return byId(cardId).querySelector("canvas");
}

class Timelines {
  overview = null; // only a page with many devices has one
  devices = []; // by index; each chart is made when it is first opened
  host = null;
  active = null; // the chart that the readout is about
  frame = null; // the id of the pending animation frame, if a redraw is scheduled
  isMovingFocus = false; // true while the script, rather than the user, is focusing a chart

  // `onMove` is called after each change of the view.
  constructor(scene, address, onMove) {
    this.scene = scene;
    this.view = scene.view;
    this.address = address;
    this.onMove = onMove;
    if (byId("overview")) this.overview = this.withInput(new Overview(canvasIn("overview"), scene));
    if (byId("host")) this.host = this.withInput(new HostChart(canvasIn("host"), scene));
    for (const button of document.querySelectorAll("[data-move]")) {
      button.onclick = () => {
        this.view.cursor = null; // so it zooms about the middle, and not where the pointer last was
        this.move(button.dataset.move);
      };
    }
    addEventListener("resize", () => this.update());
    addEventListener("scroll", () => showReadout(this.active), { passive: true });
    document.addEventListener("pointerdown", ({ target }) => {
      if (!target.matches("canvas")) this.point(null);
    });
  }

  // The charts that are on the page, from top to bottom.
  get shown() {
    return [this.overview, ...this.devices, this.host].filter((chart) => chart?.isShown);
  }

  // Lets the pointer and the keys work on a new chart, and returns it.
  withInput(chart) {
    new PointerInput(chart, this).listen();
    new KeyInput(chart, this).listen();
    return chart;
  }

  // Opens the chosen device and draws all charts. With `shouldScroll`, the chosen one gets the focus.
  showChoice(shouldScroll) {
    this.openDevices();
    this.active = null;
    this.draw();
    const chosen = this.view.device === "host" ? this.host : this.devices[this.view.device];
    const chart = chosen ?? this.shown[0];
    this.nameChosenTest(chart);
    if (!shouldScroll) return;
    chart.canvas.closest("article").scrollIntoView({ block: "nearest" });
    this.isMovingFocus = true;
    chart.canvas.focus({ preventScroll: true });
    this.isMovingFocus = false;
  }

  // Opens the chosen device's card. Without an overview, every device is open.
  openDevices() {
    for (const device of this.scene.devices) {
      const cardId = `device-${device.index}`;
      const isChosen = device.index === this.view.device;
      byId(cardId).classList.toggle("chosen", isChosen);
      if (this.overview && !isChosen) continue;
      this.devices[device.index] ??= this.withInput(new DeviceChart(canvasIn(cardId), this.scene, device));
    }
  }

  // Names the selected test under its chart, because its bar may be too narrow and its table row far down the page.
  nameChosenTest(chart) {
    const { test } = this.view;
    const line = byId("chosen-test");
    line.hidden = !test;
    if (test) line.replaceChildren("Chosen: ", element("code", test.id), ` (${testFacts(test, this.scene)})`);
    chart.canvas.closest("article").append(line);
  }

  // Navigates to a click target returned by `targetAt`.
  goTo({ keepsView, ...fields }) {
    if (keepsView) this.view.device = fields.gpu;
    else this.address.choose(new URLSearchParams(fields));
    this.moved();
    this.showChoice(keepsView);
  }

  // Applies one of MOVES. `options` is passed to `Address.write`.
  move(name, options) {
    MOVES[name](this.view);
    this.moved(options);
  }

  // Brings the address, the table and the charts up to date, after the view has changed.
  moved(options) {
    this.address.write(options);
    this.onMove();
    this.update();
  }

  // Shows the readout for a chart at a time. A null chart hides the readout, and keeps the time for the next chart.
  point(chart, time = this.view.cursor) {
    this.active = chart;
    this.view.cursor = time;
    this.update();
  }

  // Schedules a redraw for the next frame. Repeated calls cause only one redraw.
  update() {
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  // Draws the charts, their cursor and selection, the range of time and the readout.
  draw() {
    cancelAnimationFrame(this.frame);
    this.frame = null;
    const { view } = this;
    const hasCursor = this.active !== null && view.cursor !== null;
    for (const chart of this.shown) {
      chart.draw();
      this.shade(chart, "cursor", hasCursor ? moment(view.cursor) : null);
      this.shade(chart, "selection", view.selection);
    }
    const decimals = view.span < 2000 ? 2 : undefined;
    byId("range").value = `${formatTime(view.start, decimals)} to ${formatTime(view.end, decimals)}`;
    showReadout(this.active);
  }

  // Shades a span in a layer of the canvas's CSS background, so that moving the pointer redraws no chart.
  shade(chart, layer, span) {
    const isInView = span !== null && this.view.shows(span);
    const [left, width] = isInView ? chart.extent(span) : [0, 0];
    const box = `${Math.round(left)}px 0 / ${Math.round(width)}px ${chart.bottom}px`;
    chart.canvas.style.setProperty(`--${layer}`, box);
  }
}
