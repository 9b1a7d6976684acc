// The table of tests. It sorts and filters all those in view, and puts only a page of rows into the document.

const FIRST_ROWS = 25, MORE_ROWS = 200;
const ASCENDING_FIRST = ["id", "outcome", "start", "gpu", "needBasis"];
const CELL_TEXTS = {
  outcome: String,
  start: (ms) => formatTime(ms),
  duration: formatDuration,
  needBasis: (basis) => basis ?? "",
  cores: formatCores,
};

class TestTable {
  orders = {}; // all tests, by each order that has been asked for

  constructor(scene, address) {
    Object.assign(this, { scene, address, filters: address.filters });
    this.headings = [...document.querySelectorAll("#tests th")];
    this.highestBytes = scene.tests.reduce((highest, test) => Math.max(highest, test[WEIGHT_KEY]), 1);
    for (const [outcome, group] of Map.groupBy(scene.tests, (test) => test.outcome)) {
      byId("test-outcome").add(new Option(`${outcome} (${group.length.toLocaleString("en")})`, outcome));
    }
    for (const { label, place } of scene.devices) byId("test-gpu").add(new Option(label, place));
    for (const heading of this.headings) heading.firstChild.onclick = () => this.sortBy(heading.dataset.key);
    this.controls = { name: byId("test-filter"), outcome: byId("test-outcome"), on: byId("test-gpu") };
    for (const [key, control] of Object.entries(this.controls)) {
      // Typing is one step for Back, and not one for each letter.
      control.oninput = () => this.set(key, control.value, key !== "name" || !this.filters.name);
    }
    byId("more-tests").onclick = () => this.addRows(MORE_ROWS);
  }

  set(key, value, isStep = true) {
    this.filters[key] = value;
    this.address.write({ isStep });
    this.update();
  }

  sortBy(key) {
    const first = ASCENDING_FIRST.includes(key) ? key : `-${key}`, second = first === key ? `-${key}` : key;
    this.set("sort", this.filters.sort === first ? second : first);
  }

  // Unknown goes last in both directions: it is neither small nor large.
  sorted() {
    const isKnown = this.headings.some((heading) => heading.dataset.key === this.filters.sort.replace(/^-/, ""));
    const sort = isKnown ? this.filters.sort : FILTER_DEFAULTS.sort;
    const key = sort.replace("-", ""), sign = key === sort ? 1 : -1;
    for (const heading of this.headings) {
      heading.ariaSort = heading.dataset.key !== key ? null : sign > 0 ? "ascending" : "descending";
    }
    const order = (a, b) => (a === null) - (b === null) || ((a > b) - (a < b)) * sign;
    return (this.orders[sort] ??= this.scene.tests.toSorted((a, b) => order(a[key], b[key])));
  }

  update() {
    const { view } = this.scene, { name, outcome, on } = this.filters, { isZoomed } = view;
    for (const [key, control] of Object.entries(this.controls)) if (control.value !== this.filters[key]) control.value = this.filters[key];
    const words = name.toLowerCase().split(/\s+/).filter(Boolean);
    this.matching = this.sorted().filter((test) => (
      (!isZoomed || view.shows(test)) && (!outcome || test.outcome === outcome) &&
      (!on || test.devices.includes(Number(on))) && words.every((word) => test.lowerId.includes(word))
    ));
    this.ending = (words.length || outcome || on ? " that match" : "") + (isZoomed ? " in view" : "");
    byId("all-tests").hidden = !isZoomed;
    document.querySelector("#tests tbody").replaceChildren();
    this.addRows(FIRST_ROWS);
  }

  addRows(count) {
    const body = document.querySelector("#tests tbody"), { matching } = this;
    body.append(...matching.slice(body.rows.length, body.rows.length + count).map((test) => this.row(test)));
    const [shown, total] = [body.rows.length, matching.length].map((number) => number.toLocaleString("en"));
    byId("test-count").value = `${shown} of ${total}${this.ending}`;
    byId("more-tests").hidden = body.rows.length === matching.length;
  }

  row(test) {
    const link = (text, href) => Object.assign(element("a", text), { href });
    const cells = this.headings.slice(1).map(({ dataset: { key } }) => {
      const cell = element("td");
      if (key === "gpu") {
        const links = test.devices.map((place) => link(this.scene.devices[place].label, `#gpu=${place}&test=${test.place}`));
        cell.append(...links.flatMap((each, place) => (place ? [", ", each] : [each])));
      } else cell.append((CELL_TEXTS[key] ?? formatSize)(test[key]));
      if (test[key] === null) cell.className = "unknown";
      else if (key === "outcome" && hasFailed(test)) cell.className = "failure";
      else if (key === WEIGHT_KEY) {
        cell.className = "bar";
        cell.style.setProperty("--share", test[key] / this.highestBytes);
      }
      return cell;
    });
    const row = element("tr", element("td", link(test.id, `#test=${test.place}`)), ...cells);
    row.className = test === this.scene.view.test ? "leads chosen" : "leads";
    return row;
  }
}
