// The table of tests. It sorts and filters them, and puts only a page of rows into the document.

const MORE_ROWS = 200;
const MOST_LISTED_OF_ALL_DEVICES = 2;
const ASCENDING_FIRST = ["id", "rank", "outcome", "start", "gpu", "needBasis"];
// Formatters for the columns that are not declared figures.
const CELL_TEXTS = {
  rank: (rank) => String(rank ?? ""),
  outcome: (outcome) => outcome,
  start: (ms) => formatTime(ms),
  duration: formatDuration,
  needBasis: (basis) => basis ?? "",
};
// The columns that compare a test with main. `isReal` names the property that says whether a change is beyond noise.
const MAIN_COLUMNS = {
  mainMemory: { format: formatSize },
  memoryChange: { format: (bytes) => formatChange(bytes, formatSize), isReal: "hasMemoryChanged" },
  mainDuration: { format: formatDuration },
  durationChange: { format: (ms) => formatChange(ms, formatDuration), isReal: "hasDurationChanged" },
};

// A change with its sign, as "+2.0 GiB".
function formatChange(change, format) {
  if (change === 0) return "none";
  return (change > 0 ? "+" : "−") + format(Math.abs(change));
}

// Whether a test ran in a period. A test that only touches the period's edge did not.
function ranIn(test, period) {
  return test.start < period.end && test.end > period.start;
}

// A count with commas between its thousands.
function formatCount(count) {
  return count.toLocaleString("en");
}

// The number of tests, where all ranks of one test count once.
function countTests(tests) {
  const ranked = tests.filter((test) => test.rank !== null);
  return tests.length - ranked.length + new Set(ranked.map((test) => test.id)).size;
}

// Makes a link within the page.
function linkTo(href, text) {
  const link = element("a", text);
  link.href = href;
  return link;
}

// Compares two values for sorting; `sign` is -1 for descending order. Unknown values always sort last.
function compareValues(first, second, sign) {
  if (first === second) return 0;
  if (first === null) return 1;
  if (second === null) return -1;
  return first > second ? sign : -sign;
}

class TestTable {
  orders = {}; // caches the sorted list of all tests for each sort order
  matching = []; // the tests that pass the filters, in order

  constructor(scene, address) {
    this.scene = scene;
    this.address = address;
    this.filters = address.filters;
    this.body = document.querySelector("#tests tbody");
    this.headings = [...document.querySelectorAll("#tests th")];
    this.keys = this.headings.map((heading) => heading.dataset.key);
    this.units = new Map(scene.testFigures.map(({ key, unit }) => [key, unit]));
    this.fullBarBytes = scene.tests.reduce((highest, test) => Math.max(highest, test[WEIGHT_KEY]), 1);
    this.controls = { name: byId("test-filter"), outcome: byId("test-outcome"), on: byId("test-gpu") };
    this.fillMenus();
    this.listen();
  }

  // Fills the filter menus with the report's outcomes and devices.
  fillMenus() {
    for (const [outcome, tests] of Map.groupBy(this.scene.tests, (test) => test.outcome)) {
      this.controls.outcome.add(new Option(`${outcome} (${formatCount(countTests(tests))})`, outcome));
    }
    for (const { label, index } of this.scene.devices) {
      this.controls.on.add(new Option(label, index));
    }
  }

  // Attaches the event handlers of the headings, the filters and the "Show more" button.
  listen() {
    for (const heading of this.headings) {
      heading.firstChild.onclick = () => this.sortBy(heading.dataset.key);
    }
    for (const [key, control] of Object.entries(this.controls)) {
      control.oninput = () => {
        // Typing adds one history entry in total, not one per letter.
        const goesOnTyping = key === "name" && this.filters.name !== "";
        this.setFilter(key, control.value, !goesOnTyping);
      };
    }
    byId("more-tests").onclick = () => this.showMore();
  }

  // Lengthens the table. Its length is in the address, so that Back finds the same rows.
  showMore() {
    this.address.write({ isStep: false, place: "tests", rowCount: this.address.rowCount + MORE_ROWS });
    this.addRows();
  }

  // Changes a filter or the order, in the address and in the table.
  setFilter(key, value, isStep = true) {
    this.filters[key] = value;
    this.address.write({ isStep, place: "tests" });
    this.update();
  }

  // Sorts by a column in its default direction, or reverses the direction if it is already sorted that way.
  sortBy(key) {
    const directions = [key, `-${key}`];
    const [usual, opposite] = ASCENDING_FIRST.includes(key) ? directions : directions.reverse();
    this.setFilter("sort", this.filters.sort === usual ? opposite : usual);
  }

  // The sort order from the address, or the default order if the address names no valid column.
  currentOrder() {
    const isColumn = this.keys.includes(this.filters.sort.replace(/^-/, ""));
    const sort = isColumn ? this.filters.sort : FILTER_DEFAULTS.sort;
    return { sort, key: sort.replace(/^-/, ""), isDescending: sort.startsWith("-") };
  }

  // Returns all tests in the given sort order.
  sortedTests({ sort, key, isDescending }) {
    const sign = isDescending ? -1 : 1;
    this.orders[sort] ??= this.scene.tests.toSorted((first, second) => compareValues(first[key], second[key], sign));
    return this.orders[sort];
  }

  // The lower-case words that a test's name must all contain.
  searchWords() {
    return this.filters.name.toLowerCase().split(/\s+/).filter(Boolean);
  }

  // Whether a name, an outcome or a device has been chosen.
  get isFiltered() {
    return this.searchWords().length > 0 || Boolean(this.filters.outcome || this.filters.on);
  }

  // Whether the table is limited to a part of the job. A search by name covers the whole job.
  get isLimitedInTime() {
    const { view } = this.scene;
    if (this.searchWords().length > 0) return false;
    return view.isZoomed || view.period !== null;
  }

  // Whether a test ran in the chosen period or, without one, is in view.
  isInTime(test) {
    const { view } = this.scene;
    if (!view.period) return view.shows(test);
    return ranIn(test, view.period) || test === view.test;
  }

  // Whether a test passes the filters.
  matches(test, words) {
    const { outcome, on } = this.filters;
    if (outcome && test.outcome !== outcome) return false;
    if (on && !test.devices.includes(Number(on))) return false;
    return words.every((word) => test.lowerId.includes(word));
  }

  // Brings the controls, the headings and the first rows in line with the filters and the view.
  update() {
    for (const [key, control] of Object.entries(this.controls)) {
      if (control.value !== this.filters[key]) control.value = this.filters[key];
    }
    const order = this.currentOrder();
    const direction = order.isDescending ? "descending" : "ascending";
    for (const heading of this.headings) {
      heading.ariaSort = heading.dataset.key === order.key ? direction : null;
    }
    const words = this.searchWords();
    this.matching = this.sortedTests(order);
    if (this.isFiltered) this.matching = this.matching.filter((test) => this.matches(test, words));
    if (this.isLimitedInTime) this.matching = this.matching.filter((test) => this.isInTime(test));
    byId("all-tests").hidden = !this.isLimitedInTime;
    this.body.replaceChildren();
    this.addRows();
  }

  // Appends rows for the next matching tests, until the table is as long as the address says.
  addRows() {
    const tests = this.matching.slice(this.body.rows.length, this.address.rowCount);
    for (const test of tests) this.body.append(this.row(test));
    byId("test-count").value = this.describeCount();
    byId("more-tests").hidden = this.body.rows.length === this.matching.length;
  }

  // Says how many rows are shown, as "25 of 1,200 that match in view". Each rank of a test has a row.
  describeCount() {
    let text = `${formatCount(this.body.rows.length)} of ${formatCount(this.matching.length)}`;
    const testCount = this.keys.includes("rank") ? countTests(this.matching) : this.matching.length;
    if (testCount < this.matching.length) text += ` rows (${formatCount(testCount)} test${testCount > 1 ? "s" : ""})`;
    if (this.isFiltered) text += " that match";
    if (!this.isLimitedInTime) return text;
    const { period } = this.scene.view;
    return period ? `${text} between ${formatTime(period.start)} and ${formatTime(period.end)}` : `${text} in view`;
  }

  // Makes a test's row.
  row(test) {
    const name = element("td", linkTo(`#test=${test.index}`, test.id));
    const cells = this.keys.slice(1).map((key) => this.cell(test, key));
    const row = element("tr", name, ...cells);
    row.className = test === this.scene.view.test ? "leads chosen" : "leads";
    return row;
  }

  // Makes a test's cell in one column.
  cell(test, key) {
    if (key in MAIN_COLUMNS) return this.cellOnMain(test, key);
    const value = test[key];
    const cell = element("td", ...this.cellContents(test, key));
    if (value === null) {
      cell.className = "unknown";
    } else if (key === "outcome" && hasFailed(test)) {
      cell.className = "failure";
    } else if (key === WEIGHT_KEY) {
      cell.className = "bar";
      cell.style.setProperty("--share", value / this.fullBarBytes);
    }
    return cell;
  }

  // Makes a cell that compares a test with main. It is empty if the test was not compared.
  cellOnMain(test, key) {
    const { format, isReal } = MAIN_COLUMNS[key];
    const value = test[key];
    const cell = element("td");
    if (!test.isCompared) return cell;
    cell.textContent = value === null ? UNKNOWN : format(value);
    if (value === null) cell.className = "unknown";
    else if (isReal && !test[isReal]) cell.className = "noise";
    else if (isReal && value > 0) cell.className = "growth";
    return cell;
  }

  // The text of a cell, or the links to the test on each of its devices.
  cellContents(test, key) {
    if (this.units.has(key)) return [formatAmount(test[key], this.units.get(key))];
    if (key !== "gpu") return [CELL_TEXTS[key](test[key])];
    const deviceCount = this.scene.devices.length;
    if (test.devices.length === deviceCount && deviceCount > MOST_LISTED_OF_ALL_DEVICES) return [`all ${deviceCount}`];
    const contents = [];
    for (const index of test.devices) {
      if (contents.length > 0) contents.push(", ");
      contents.push(linkTo(`#gpu=${index}&test=${test.index}`, this.scene.devices[index].label));
    }
    return contents;
  }
}
