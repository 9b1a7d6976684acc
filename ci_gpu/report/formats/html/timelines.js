// The charts together, and how pointer and keys move their view.

const LEAST_DRAG_PX = 6;
const MOVES = {
  in: (view) => view.zoom(0.5),
  out: (view) => view.zoom(2),
  earlier: (view) => view.pan(-view.span / 4),
  later: (view) => view.pan(view.span / 4),
  reset: (view) => view.reset(),
  back: (view) => view.moveCursor(view.cursor - view.span / 100),
  forward: (view) => view.moveCursor(view.cursor + view.span / 100),
};
const KEYS = { "+": "in", "=": "in", "-": "out", 0: "reset", Escape: "reset", ArrowLeft: "back", ArrowRight: "forward" };
const SHIFTED_KEYS = { ...KEYS, ArrowLeft: "earlier", ArrowRight: "later" };

class Timelines {
  active = null; // the chart that the readout is about
  frame = null;

  // `onMove` hears of each change of the view.
  constructor(scene, address, onMove) {
    Object.assign(this, { scene, view: scene.view, address, onMove });
    const canvasOf = (id) => byId(id)?.querySelector("canvas");
    this.overview = canvasOf("overview") && new Overview(canvasOf("overview"), scene);
    this.host = canvasOf("host") && new HostChart(canvasOf("host"), scene);
    this.devices = []; // each is made when it is first opened
    for (const chart of [this.overview, this.host].filter(Boolean)) this.follow(chart);
    for (const button of document.querySelectorAll("[data-move]")) {
      button.onclick = () => {
        this.view.cursor = null; // so it zooms about the middle, and not where the pointer last was
        this.move(button.dataset.move);
      };
    }
    addEventListener("resize", () => this.update());
    addEventListener("scroll", () => showReadout(this.active), { passive: true });
    document.addEventListener("pointerdown", ({ target }) => target.matches("canvas") || this.point(null));
  }

  get shown() {
    return [this.overview, ...this.devices, this.host].filter((chart) => chart?.isShown);
  }

  // Opens the chosen device, and with `goesThere` brings it into view.
  showChoice(goesThere) {
    for (const device of this.scene.devices) {
      const card = byId(`device-${device.place}`), isChosen = device.place === this.view.device;
      card.classList.toggle("chosen", isChosen);
      if ((isChosen || !this.overview) && !this.devices[device.place]) {
        this.follow((this.devices[device.place] = new DeviceChart(card.querySelector("canvas"), this.scene, device)));
      }
    }
    this.active = null;
    this.draw();
    const chart = (this.view.device === "host" ? this.host : this.devices[this.view.device]) || this.shown[0];
    this.nameChosenTest(chart);
    if (!goesThere) return;
    chart.canvas.closest("article").scrollIntoView({ block: "nearest" });
    this.isLeading = true;
    chart.canvas.focus({ preventScroll: true });
    this.isLeading = false;
  }

  // A short test's bar has no room for its name, and its row may be far down the table.
  nameChosenTest(chart) {
    const { test } = this.view, line = byId("chosen-test");
    line.hidden = !test;
    if (test) line.replaceChildren("Chosen: ", element("code", test.id), ` (${testFacts(test, this.scene)})`);
    chart.canvas.closest("article").append(line);
  }

  move(name, options) {
    MOVES[name](this.view);
    this.moved(options);
  }

  moved(options) {
    this.address.write(options);
    this.onMove();
    this.update();
  }

  // The cursor's moment stays when the readout goes, for the next chart to take up.
  point(chart, time = this.view.cursor) {
    this.active = chart;
    this.view.cursor = time;
    this.update();
  }

  update() {
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.frame);
    this.frame = null;
    const { view, shown } = this, cursor = this.active && view.cursor !== null ? { start: view.cursor, end: view.cursor } : null;
    for (const chart of shown) {
      chart.draw();
      // In the canvas's CSS background, so that a move of the pointer draws no chart again.
      for (const [name, span] of [["cursor", cursor], ["selection", view.selection]]) {
        const [left, width] = span && view.shows(span) ? chart.extent(span) : [0, 0];
        chart.canvas.style.setProperty(`--${name}`, `${Math.round(left)}px 0 / ${Math.round(width)}px ${chart.bottom}px`);
      }
    }
    const decimals = view.span < 2000 ? 2 : undefined;
    byId("range").value = `${formatTime(view.start, decimals)} to ${formatTime(view.end, decimals)}`;
    showReadout(this.active);
  }

  lead({ keepsView, ...target }) {
    if (keepsView) this.view.device = target.gpu;
    else this.address.choose(new URLSearchParams(target));
    this.moved();
    this.showChoice(keepsView);
  }

  follow(chart) {
    this.followPointer(chart);
    this.followKeys(chart);
  }

  followPointer(chart) {
    const { canvas } = chart, { view } = this;
    let fromX = null;
    const dragged = ({ clientX }) => {
      if (fromX === null || Math.abs(clientX - fromX) < LEAST_DRAG_PX) return null;
      return { start: chart.timeAt(Math.min(fromX, clientX)), end: chart.timeAt(Math.max(fromX, clientX)) };
    };
    const point = (event) => {
      if (chart.rowAt) chart.row = chart.rowAt(event.offsetY);
      this.point(chart, chart.timeAt(event.clientX));
    };
    canvas.onpointerdown = (event) => {
      if (event.button === 0) fromX = event.clientX;
      canvas.setPointerCapture(event.pointerId);
      point(event);
    };
    canvas.onpointermove = (event) => {
      view.drag = dragged(event);
      point(event);
    };
    canvas.onpointerup = (event) => {
      const span = dragged(event), isClick = fromX !== null && !span;
      const target = isClick && chart.targetAt(chart.timeAt(event.clientX), event.offsetY);
      fromX = view.drag = null;
      if (target) return this.lead(target);
      if (span) view.show(span.start, span.end);
      if (span) this.moved();
      point(event);
    };
    canvas.onpointercancel = () => {
      fromX = view.drag = null;
      this.point(null);
    };
    canvas.onpointerleave = (event) => event.pointerType === "touch" || this.point(null); // a tap's readout stays
    canvas.ondblclick = () => this.move("reset");
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return; // a pinch on a trackpad has it too; a plain wheel scrolls the page
      event.preventDefault();
      view.zoom(Math.exp(clamp(event.deltaY, -50, 50) / 100));
      this.moved({ isStep: false });
    }, { passive: false });
  }

  followKeys(chart) {
    const { canvas } = chart, { view } = this;
    const takeCursor = () => this.point(chart, view.cursor ?? view.start + view.span / 2);
    canvas.onfocus = () => this.isLeading || !canvas.matches(":focus-visible") || takeCursor();
    canvas.onblur = () => this.active === chart && this.point(null);
    canvas.onkeydown = (event) => {
      const move = (event.shiftKey ? SHIFTED_KEYS : KEYS)[event.key], step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
      const opens = event.key === "Enter" && chart.rowAt;
      if (!(move || step || opens) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      takeCursor();
      if (opens) this.lead({ gpu: chart.row, keepsView: true });
      else if (step) this.stepFrom(chart, step);
      else if (["back", "forward"].includes(move)) this.read(move);
      else this.move(move, { isStep: !event.repeat });
    };
  }

  // The view moves only once the cursor has reached its edge.
  read(move) {
    const { start } = this.view;
    MOVES[move](this.view);
    if (this.view.start === start) this.update();
    else this.moved({ isStep: false });
  }

  stepFrom(chart, step) {
    if (chart.rowAt && this.scene.devices[chart.row + step]) chart.row += step;
    else this.shown[this.shown.indexOf(chart) + step]?.canvas.focus();
  }
}
