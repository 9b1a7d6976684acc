// Stores the selection, view and filters in the URL fragment, so that they can be shared, and Back undoes a change.
//
// An address looks like "#gpu=3&test=17&at=1000-2000&view=0-9000&sort=start&rows=225&show=tests". links.py
// writes them too. `show` is there if the user last worked in the table of tests, and not on the charts.

// The figure by which tests are sorted initially. Its cells also show bars.
const HAS_OWN_MEMORY = document.querySelector('#tests [data-key="memory_own_bytes"]') !== null;
const WEIGHT_KEY = HAS_OWN_MEMORY ? "memory_own_bytes" : "memory_need_bytes";
// `sort` is a column's key, prefixed with "-" for descending order. `on` is a device's index.
const FILTER_DEFAULTS = { sort: `-${WEIGHT_KEY}`, name: "", outcome: "", on: "" };

const FIRST_ROWS = 25;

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
  rowCount = FIRST_ROWS; // how many tests the table shows at most
  written = location.hash; // the fragment that the page currently reflects

  // `onChange` is called after a link is followed or Back is pressed. Its argument says what to scroll to: "chart",
  // "tests" or null.
  constructor(scene, onChange) {
    this.scene = scene;
    this.view = scene.view;
    this.onChange = onChange;
    addEventListener("hashchange", () => {
      if (location.hash !== this.written) this.follow();
    });
    document.addEventListener("click", (event) => this.onClick(event));
  }

  // The keys of the filters that are not at their defaults.
  changedFilters() {
    return Object.keys(FILTER_DEFAULTS).filter((key) => this.filters[key] !== FILTER_DEFAULTS[key]);
  }

  // Shows what the page's address names. After Back, the page is scrolled to where it was left.
  follow() {
    const place = this.read();
    const leftAt = history.state?.scrollY;
    this.onChange(leftAt === undefined ? place : null);
    if (leftAt !== undefined) scrollTo(0, leftAt);
  }

  // Applies the page's address, and returns the place that it points at.
  read() {
    this.written = location.hash;
    if (!location.hash) {
      // With no fragment, select the verdict's test and show the whole job.
      this.apply(fieldsOf(byId("cause")?.hash ?? ""));
      this.view.reset();
      return null;
    }
    const fields = fieldsOf(location.hash);
    this.apply(fields);
    return placeOf(fields);
  }

  // Applies the filters and the selection in an address's fields.
  apply(fields) {
    for (const key in FILTER_DEFAULTS) {
      this.filters[key] = fields.get(key) ?? FILTER_DEFAULTS[key];
    }
    this.rowCount = /^\d+$/.test(fields.get("rows")) ? Number(fields.get("rows")) : FIRST_ROWS;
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
  // passes false. `place` is where the user is working, and `rowCount` is how many tests the table is to show.
  write({ isStep = true, place = "chart", rowCount = FIRST_ROWS } = {}) {
    this.rowCount = rowCount;
    const { view } = this;
    const fields = new URLSearchParams();
    if (view.device !== null) fields.set("gpu", view.device);
    if (view.test) fields.set("test", view.test.index);
    if (view.mark) fields.set("at", writeSpan(view.mark));
    fields.set("view", writeSpan(view));
    for (const key of this.changedFilters()) fields.set(key, this.filters[key]);
    if (rowCount !== FIRST_ROWS) fields.set("rows", rowCount);
    if (place === "tests") fields.set("show", place);
    const hash = `#${fields}`;
    if (hash === location.hash) return;
    if (isStep) {
      history.replaceState({ scrollY }, "");
      location.hash = hash;
    } else {
      location.replace(hash);
    }
    this.written = location.hash;
  }

  // Follows a link within the page. The table keeps its order and filters, unless the link has an order of its own.
  onClick(event) {
    const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey;
    if (opensElsewhere) return;
    const link = clickedLink(event.target);
    if (!link?.getAttribute("href").startsWith("#")) return;
    event.preventDefault();
    const fields = fieldsOf(link.hash);
    if ("keepsView" in link.dataset) this.view.device = Number(fields.get("gpu"));
    else this.choose(fields);
    if (fields.has("sort")) Object.assign(this.filters, FILTER_DEFAULTS, { sort: fields.get("sort") });
    const place = fields.get("show") === "tests" ? "tests" : "chart";
    this.write({ place });
    this.onChange(place);
  }
}

// The place that an address's fields point at: "chart", "tests" or null.
function placeOf(fields) {
  if (fields.get("show") === "tests") return "tests";
  if (["gpu", "test", "at", "view"].some((key) => fields.has(key))) return "chart";
  return Object.keys(FILTER_DEFAULTS).some((key) => fields.has(key)) ? "tests" : null;
}

// Returns the link that a click activates, if any. A click anywhere in a `.leads` row activates the row's first link.
function clickedLink(target) {
  const link = target.closest("a");
  if (link) return link;
  const row = target.closest(".leads");
  if (!row) return null; // saves asking for the selection, which lays out the page
  const isSelectingText = !getSelection().isCollapsed;
  return isSelectingText ? null : row.querySelector("a");
}
