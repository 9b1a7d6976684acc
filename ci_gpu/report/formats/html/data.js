// Unpacks what chart_data.py has packed. The result is the "scene": all that the charts and the table show.

const FIRST_GIB_CODE = 1024;

// Undoes `size_code` in steps.py.
function decodeSize(code) {
  if (code > FIRST_GIB_CODE) return ((code - FIRST_GIB_CODE) / 10) * GIB;
  return Math.min(code * MIB, GIB - 1);
}

// The function that undoes `_encoder` in chart_data.py for a metric.
function decoderOf(key) {
  if (key === "memory") return decodeSize;
  if (key.endsWith("_per_s")) return (kib) => kib * KIB;
  return (value) => value;
}

// Reads one part of the data, which the page holds as base64 of compressed JSON.
async function unpack(name) {
  const text = atob(byId(`packed-${name}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) {
    bytes[place] = text.charCodeAt(place);
  }
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(json).json();
}

// A device's or the host's steps, in the order of their times. A step is one sample, or several merged.
class Steps {
  constructor({ wait, span, partial, ...columns }) {
    this.length = span.length;
    this.partial = partial; // 1 for a step of which a part is unknown
    this.starts = new Float64Array(this.length);
    this.ends = new Float64Array(this.length);
    let time = 0;
    for (let place = 0; place < this.length; place++) {
      this.starts[place] = time + wait[place];
      time = this.starts[place] + span[place];
      this.ends[place] = time;
    }
    this.columns = {}; // by metric; an unknown value is below 0
    for (const [key, codes] of Object.entries(columns)) {
      this.columns[key] = Float64Array.from(codes, decoderOf(key));
    }
  }

  // The place of the first step that ends after this time.
  search(time) {
    let low = 0;
    let high = this.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.ends[middle] > time) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  // The place of the step that covers this time, or null in a gap.
  placeAt(time) {
    const place = this.search(time);
    if (place < this.length) return this.starts[place] <= time ? place : null;
    const last = this.length - 1;
    return this.ends[last] === time ? last : null;
  }

  // A metric's value in one step, or null if it is unknown or the place is null.
  value(key, place) {
    if (place === null) return null;
    const value = this.columns[key]?.[place];
    return value >= 0 ? value : null;
  }

  // The highest value of a metric that has a column.
  highest(key) {
    return this.columns[key].reduce((highest, value) => Math.max(highest, value), 0);
  }
}

// Unpacks all the data, and gives the scene its tests, and its devices and its host their steps.
async function readScene() {
  const [scene, testColumns, allSteps] = await Promise.all(["scene", "tests", "steps"].map(unpack));
  scene.tests = readTests(testColumns, scene.testFigures);
  scene.host = new Steps(allSteps.at(-1));
  scene.devices.forEach((device, place) => {
    device.place = place;
    device.steps = new Steps(allSteps[place]);
    // A gap that names no device is of them all.
    device.gaps = scene.gaps.filter((gap) => gap.devices.length === 0 || gap.devices.includes(place));
    device.faults = device.faults.map(({ time, message }) => ({ ...moment(time), message }));
  });
  return scene;
}

// Turns the columns of tests into an object for each, in the order of their starts.
function readTests(columns, figures) {
  const keys = Object.keys(columns);
  const sizeKeys = figures.filter(({ unit }) => unit === "B").map(({ key }) => key);
  return columns.id.map((id, place) => {
    const test = { place, lowerId: id.toLowerCase() };
    for (const key of keys) test[key] = columns[key][place];
    for (const key of sizeKeys) {
      if (test[key] !== null) test[key] = decodeSize(test[key]);
    }
    test.end = test.start + test.duration;
    test.gpu = test.devices[0] ?? null;
    return test;
  });
}

// Says why a device has no value for a metric at a time.
function whyUnknown(device, scene, time) {
  const place = device.steps.placeAt(time);
  if (place !== null) {
    const status = device.steps.value("status", place);
    return status === null ? "the driver did not give it" : scene.statuses[status];
  }
  const gap = device.gaps.find((candidate) => covers(candidate, time));
  if (!gap) return "no sample was taken";
  return `no sample for ${formatDuration(lengthOf(gap))} (${gap.reason})`;
}
