// Keeps all that was chosen in the page's address, so that it can be sent on, and Back undoes it.

const WEIGHT_KEY = document.querySelector('#tests [data-key="ownBytes"]') ? "ownBytes" : "needBytes";
const FILTER_DEFAULTS = { sort: `-${WEIGHT_KEY}`, name: "", outcome: "", on: "" };

function readSpan(text) {
  const [, start, end] = /^(\d+)-(\d+)$/.exec(text ?? "") ?? [];
  return start ? { start: Number(start), end: Math.max(start, end) } : null;
}

const writeSpan = ({ start, end }) => `${Math.round(start)}-${Math.round(end)}`;

class Address {
  filters = { ...FILTER_DEFAULTS };
  written = location.hash;

  constructor(scene, onChange) {
    Object.assign(this, { scene, view: scene.view, onChange });
    addEventListener("hashchange", () => {
      if (location.hash !== this.written) onChange(this.read());
    });
    document.addEventListener("click", (event) => this.onClick(event));
  }

  // With no address, the verdict's test is chosen, and the whole job is in view. Returns whether there was one.
  read() {
    this.written = location.hash;
    const fields = new URLSearchParams((location.hash || byId("cause")?.hash || "").slice(1));
    for (const key in FILTER_DEFAULTS) this.filters[key] = fields.get(key) ?? FILTER_DEFAULTS[key];
    this.choose(fields);
    if (!location.hash) this.view.reset();
    return Boolean(location.hash && (this.view.selection || this.view.isZoomed || this.view.device !== null));
  }

  // Sorted or filtered, and not zoomed as a link would have.
  get isAboutTable() {
    return !this.view.isZoomed && Object.keys(FILTER_DEFAULTS).some((key) => this.filters[key] !== FILTER_DEFAULTS[key]);
  }

  choose(fields) {
    const { view, scene } = this, gpu = fields.get("gpu");
    view.test = (/^\d+$/.test(fields.get("test")) && scene.tests[fields.get("test")]) || null;
    view.mark = readSpan(fields.get("at"));
    view.device = gpu === "host" ? gpu : (scene.devices[gpu]?.place ?? view.test?.gpu ?? null);
    const shown = readSpan(fields.get("view")), chosen = [view.test, view.mark].filter(Boolean);
    if (shown) view.show(shown.start, shown.end);
    else if (!chosen.length) view.reset();
    else view.showAround({ start: Math.min(...chosen.map((s) => s.start)), end: Math.max(...chosen.map((s) => s.end)) });
    const { test, mark } = view;
    view.cursor = mark?.start ?? (test ? test.start + (test.peakAfter ?? 0) : null);
    if (view.cursor !== null) view.cursor = clamp(view.cursor, view.start, view.end);
  }

  // A step that Back should undo, or one of many small ones, as when a key is held down.
  write({ isStep = true } = {}) {
    const { view } = this, fields = new URLSearchParams();
    if (view.device !== null) fields.set("gpu", view.device);
    if (view.test) fields.set("test", view.test.place);
    if (view.mark) fields.set("at", writeSpan(view.mark));
    fields.set("view", writeSpan(view));
    for (const key in FILTER_DEFAULTS) if (this.filters[key] !== FILTER_DEFAULTS[key]) fields.set(key, this.filters[key]);
    const hash = `#${fields}`;
    if (hash === location.hash) return;
    if (isStep) location.hash = hash;
    else location.replace(hash);
    this.written = location.hash;
  }

  // A link keeps the table's order and filters. A row that leads somewhere does so from anywhere in it.
  onClick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    const row = getSelection().isCollapsed ? event.target.closest(".leads") : null;
    const link = event.target.closest("a") ?? row?.querySelector("a");
    if (!link?.getAttribute("href").startsWith("#")) return;
    event.preventDefault();
    const fields = new URLSearchParams(link.hash.slice(1));
    if ("keepsView" in link.dataset) this.view.device = Number(fields.get("gpu"));
    else this.choose(fields);
    this.write();
    this.onChange(link.id !== "all-tests");
  }
}
