// What the pointer and the keys do on a chart.

const LEAST_DRAG_PX = 6;
// Key bindings. A key triggers one of MOVES, moves the cursor, or moves to another row or chart.
const MOVE_KEYS = { "+": "in", "=": "in", "-": "out", 0: "reset", Escape: "reset" };
const SHIFTED_MOVE_KEYS = { ...MOVE_KEYS, ArrowLeft: "earlier", ArrowRight: "later" };
const CURSOR_KEYS = { ArrowLeft: -1, ArrowRight: 1 };
const ROW_KEYS = { ArrowUp: -1, ArrowDown: 1 };
const CURSOR_STEPS_IN_VIEW = 100;

// Handles the pointer: hovering shows the readout, clicking selects, and dragging or pinching zooms.
class PointerInput {
  pressedX = null; // where the main button went down, while it is down

  constructor(chart, timelines) {
    this.chart = chart;
    this.timelines = timelines;
    this.view = timelines.view;
  }

  // Begins to follow the pointer on the chart's canvas.
  listen() {
    const { canvas } = this.chart;
    canvas.onpointerdown = (event) => this.onDown(event);
    canvas.onpointermove = (event) => this.onMove(event);
    canvas.onpointerup = (event) => this.onUp(event);
    canvas.onpointercancel = () => this.onCancel();
    canvas.onpointerleave = (event) => this.onLeave(event);
    canvas.ondblclick = () => this.timelines.move("reset");
    canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
  }

  // Begins what may be a click or a drag.
  onDown(event) {
    if (event.button === 0) this.pressedX = event.clientX;
    this.chart.canvas.setPointerCapture(event.pointerId);
    this.pointAt(event);
  }

  // Moves the cursor, and the end of any drag.
  onMove(event) {
    this.view.drag = this.draggedSpan(event);
    this.pointAt(event);
  }

  // Zooms to what was dragged over, or goes to what was clicked.
  onUp(event) {
    const { chart, timelines } = this;
    const wasPressed = this.pressedX !== null;
    const span = this.draggedSpan(event);
    this.release();
    if (span) {
      this.view.show(span.start, span.end);
      timelines.moved();
    } else if (wasPressed) {
      const target = chart.targetAt(chart.timeAt(event.clientX), event.offsetY);
      if (target) {
        timelines.goTo(target);
        return;
      }
    }
    this.pointAt(event);
  }

  // Cancels the drag, for example when a touch turns into a page scroll.
  onCancel() {
    this.release();
    this.timelines.point(null);
  }

  // Hides the readout, except after a tap, because lifting a finger always fires this event.
  onLeave(event) {
    if (event.pointerType !== "touch") this.timelines.point(null);
  }

  // Zooms on Ctrl and the wheel, which is also how a trackpad reports a pinch. A plain wheel scrolls the page.
  onWheel(event) {
    if (!event.ctrlKey) return;
    event.preventDefault();
    this.view.zoom(Math.exp(clamp(event.deltaY, -50, 50) / 100));
    this.timelines.moved({ isStep: false });
  }

  // Ends a click or a drag.
  release() {
    this.pressedX = null;
    this.view.drag = null;
  }

  // The span between the press and the pointer, or null if the pointer is not dragging.
  draggedSpan({ clientX }) {
    const { chart, pressedX } = this;
    if (pressedX === null || Math.abs(clientX - pressedX) < LEAST_DRAG_PX) return null;
    return { start: chart.timeAt(Math.min(pressedX, clientX)), end: chart.timeAt(Math.max(pressedX, clientX)) };
  }

  // Shows the readout for what is under the pointer.
  pointAt(event) {
    const { chart } = this;
    if (chart instanceof Overview) chart.row = chart.rowAt(event.offsetY);
    this.timelines.point(chart, chart.timeAt(event.clientX));
  }
}

// Handles the keyboard: keys move the cursor, pan and zoom the focused chart, and move between charts.
class KeyInput {
  constructor(chart, timelines) {
    this.chart = chart;
    this.timelines = timelines;
    this.view = timelines.view;
  }

  // Begins to follow the focus and the keys on the chart's canvas.
  listen() {
    const { chart, timelines } = this;
    const { canvas } = chart;
    canvas.onfocus = () => {
      const cameByKeys = canvas.matches(":focus-visible") && !timelines.isMovingFocus;
      if (cameByKeys) this.takeCursor();
    };
    canvas.onblur = () => {
      if (timelines.active === chart) timelines.point(null);
    };
    canvas.onkeydown = (event) => this.onKey(event);
  }

  // Runs the action bound to a key, and leaves unbound keys to the browser.
  onKey(event) {
    const isShortcut = event.ctrlKey || event.metaKey || event.altKey;
    const action = this.actionOf(event);
    if (isShortcut || !action) return;
    event.preventDefault();
    this.takeCursor();
    action();
  }

  // Returns the action bound to a key, or null.
  actionOf({ key, shiftKey, repeat }) {
    const { chart, timelines } = this;
    const moves = shiftKey ? SHIFTED_MOVE_KEYS : MOVE_KEYS;
    if (key in moves) return () => timelines.move(moves[key], { isStep: !repeat });
    if (key in CURSOR_KEYS) return () => this.stepCursor(CURSOR_KEYS[key]);
    if (key in ROW_KEYS) return () => this.stepRow(ROW_KEYS[key]);
    if (key === "Enter" && chart instanceof Overview) return () => timelines.goTo({ gpu: chart.row, keepsView: true });
    return null;
  }

  // Shows the readout for this chart, at the cursor's last time or else in the middle.
  takeCursor() {
    this.timelines.point(this.chart, this.view.cursor ?? this.view.middle);
  }

  // Moves the cursor one step back (-1) or forward (1). The view pans only when the cursor reaches its edge.
  stepCursor(direction) {
    const { view, timelines } = this;
    const startBefore = view.start;
    view.moveCursor(view.cursor + (direction * view.span) / CURSOR_STEPS_IN_VIEW);
    if (view.start === startBefore) timelines.update();
    else timelines.moved({ isStep: false });
  }

  // Goes up (-1) or down (1): to the overview's next row if there is one, or else to the next chart.
  stepRow(direction) {
    const { chart, timelines } = this;
    if (chart instanceof Overview && timelines.scene.devices[chart.row + direction]) {
      chart.row += direction;
      return;
    }
    const charts = timelines.shown;
    charts[charts.indexOf(chart) + direction]?.canvas.focus();
  }
}
