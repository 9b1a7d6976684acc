// Stores the selection, view and filters in the URL fragment, so that they can be shared, and Back undoes a change.
//
// An address looks like "#gpu=3&test=17&at=1000-2000&view=0-9000&sort=start". links.py writes them too.

// The figure by which tests are sorted initially. Its cells also show bars.
const HAS_OWN_MEMORY = document.querySelector('#tests [data-key="memory_own_bytes"]') !== null;
const WEIGHT_KEY = HAS_OWN_MEMORY ? "memory_own_bytes" : "memory_need_bytes";
// `sort` is a column's key, prefixed with "-" for descending order. `on` is a device's index.
const FILTER_DEFAULTS = { sort: `-${WEIGHT_KEY}`, name: "", outcome: "", on: "" };

// Reads a span from "1000-2000". Any other text, or null, gives null.
function readSpan(text) {
  const match = /^(\d+)-(\d+)$/.exec(text ?? "");
  if (!match) return null;
  const start = Number(match[1]);
  return { start, end: Math.max(start, Number(match[2])) };
}

// Writes a span as "1000-2000".
function writeSpan({ start, end }) {
  return `${Math.round(start)}-${Math.round(end)}`;
}

// Reads the fields of an address that begins with "#".
function fieldsOf(hash) {
  return new URLSearchParams(hash.slice(1));
}

class Address {
  filters = { ...FILTER_DEFAULTS };
  written = location.hash; // the fragment that the page currently reflects

  // `onChange` is called after a link is followed or Back is pressed. Its argument says whether to scroll to the
  // selected chart.
  constructor(scene, onChange) {
    this.scene = scene;
    this.view = scene.view;
    this.onChange = onChange;
    addEventListener("hashchange", () => {
      if (location.hash !== this.written) onChange(this.read());
    });
    document.addEventListener("click", (event) => this.onClick(event));
  }

  // Whether the address refers to the table: the table is sorted or filtered, and the charts are not zoomed.
  get isAboutTable() {
    return !this.view.isZoomed && this.changedFilters().length > 0;
  }

  // The keys of the filters that are not at their defaults.
  changedFilters() {
    return Object.keys(FILTER_DEFAULTS).filter((key) => this.filters[key] !== FILTER_DEFAULTS[key]);
  }

  // Applies the page's address, and returns whether it points at something on a chart.
  read() {
    const { view } = this;
    this.written = location.hash;
    if (!location.hash) {
      // With no fragment, select the verdict's test and show the whole job.
      this.apply(fieldsOf(byId("cause")?.hash ?? ""));
      view.reset();
      return false;
    }
    this.apply(fieldsOf(location.hash));
    return view.selection !== null || view.isZoomed || view.device !== null;
  }

  // Applies the filters and the selection in an address's fields.
  apply(fields) {
    for (const key in FILTER_DEFAULTS) {
      this.filters[key] = fields.get(key) ?? FILTER_DEFAULTS[key];
    }
    this.choose(fields);
  }

  // Chooses the test, the time and the device that the fields name, and brings them into view.
  choose(fields) {
    const { view } = this;
    view.test = this.findTest(fields.get("test"));
    view.mark = readSpan(fields.get("at"));
    view.device = this.findDevice(fields.get("gpu")) ?? view.test?.gpu ?? null;
    this.showChoice(readSpan(fields.get("view")));
    view.cursor = null;
    if (view.test) view.cursor = view.test.start + (view.test.peakAfter ?? 0);
    if (view.mark) view.cursor = view.mark.start;
    view.keepCursorInView();
  }

  // Returns the test whose index is `text`, or null.
  findTest(text) {
    if (!/^\d+$/.test(text)) return null;
    return this.scene.tests[text] ?? null;
  }

  // Parses the `gpu` field into a device's index, "host" or null.
  findDevice(text) {
    if (text === "host") return text;
    return this.scene.devices[text]?.index ?? null;
  }

  // Shows `askedSpan` if given, or else the selection, or else the whole job.
  showChoice(askedSpan) {
    const { view } = this;
    const chosen = [view.test, view.mark].filter(Boolean);
    if (askedSpan) {
      view.show(askedSpan.start, askedSpan.end);
    } else if (chosen.length > 0) {
      const start = Math.min(...chosen.map((span) => span.start));
      const end = Math.max(...chosen.map((span) => span.end));
      view.showAround({ start, end });
    } else {
      view.reset();
    }
  }

  // Writes the current state to the URL. With `isStep`, this adds a history entry. Repeated input, such as a held key,
  // passes false.
  write({ isStep = true } = {}) {
    const { view } = this;
    const fields = new URLSearchParams();
    if (view.device !== null) fields.set("gpu", view.device);
    if (view.test) fields.set("test", view.test.index);
    if (view.mark) fields.set("at", writeSpan(view.mark));
    fields.set("view", writeSpan(view));
    for (const key of this.changedFilters()) fields.set(key, this.filters[key]);
    const hash = `#${fields}`;
    if (hash === location.hash) return;
    if (isStep) location.hash = hash;
    else location.replace(hash);
    this.written = location.hash;
  }

  // Follows a link within the page, and keeps the table's order and filters.
  onClick(event) {
    const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey;
    if (opensElsewhere) return;
    const link = clickedLink(event.target);
    if (!link?.getAttribute("href").startsWith("#")) return;
    event.preventDefault();
    const fields = fieldsOf(link.hash);
    if ("keepsView" in link.dataset) this.view.device = Number(fields.get("gpu"));
    else this.choose(fields);
    this.write();
    this.onChange(link.id !== "all-tests");
  }
}

// Returns the link that a click activates, if any. A click anywhere in a `.leads` row activates the row's first link.
function clickedLink(target) {
  const link = target.closest("a");
  if (link) return link;
  const isSelectingText = !getSelection().isCollapsed;
  return isSelectingText ? null : target.closest(".leads")?.querySelector("a");
}
