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
  for (let index = 0; index < text.length; index++) {
    bytes[index] = text.charCodeAt(index);
  }
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(json).json();
}

// The chronological steps of a device or of the host. A step is one sample, or several merged samples.
class Steps {
  constructor({ wait, span, partial, ...columns }) {
    this.length = span.length;
    this.wholePlots = new Map(); // the latest plot of the whole job, for each mean and peak
    this.partial = partial; // 1 for each step that is partly unknown
    this.starts = new Float64Array(this.length);
    this.ends = new Float64Array(this.length);
    let time = 0;
    for (let index = 0; index < this.length; index++) {
      this.starts[index] = time + wait[index];
      time = this.starts[index] + span[index];
      this.ends[index] = time;
    }
    this.columns = {}; // by metric; an unknown value is below 0
    for (const [key, codes] of Object.entries(columns)) {
      this.columns[key] = Float64Array.from(codes, decoderOf(key));
    }
  }

  // The index of the first step that ends after this time.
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

  // The index of the step that covers this time, or null in a gap.
  indexAt(time) {
    const index = this.search(time);
    if (index < this.length) return this.starts[index] <= time ? index : null;
    const last = this.length - 1;
    return this.ends[last] === time ? last : null;
  }

  // A metric's value in one step, or null if it is unknown or the index is null.
  value(key, index) {
    if (index === null) return null;
    const value = this.columns[key]?.[index];
    return value >= 0 ? value : null;
  }

  // The highest value of a metric. The metric must have a column.
  highest(key) {
    return this.columns[key].reduce((highest, value) => Math.max(highest, value), 0);
  }
}

// Unpacks all the data into the scene, attaching the tests, and the steps of each device and of the host.
async function readScene() {
  const [scene, testColumns, idle, allSteps] = await Promise.all(["scene", "tests", "idle", "steps"].map(unpack));
  scene.idle = idle.map(readIdlePeriod);
  scene.tests = readTests(testColumns, scene.testFigures);
  scene.host = new Steps(allSteps.at(-1));
  scene.devices.forEach((device, index) => {
    device.index = index;
    device.steps = new Steps(allSteps[index]);
    // A gap that lists no devices affects every device.
    device.gaps = scene.gaps.filter((gap) => gap.devices.length === 0 || gap.devices.includes(index));
    device.idle = scene.idle.filter((period) => period.devices.includes(index));
    device.faults = device.faults.map(({ time, message }) => ({ ...moment(time), message }));
  });
  return scene;
}

// Makes spans of an idle period and of its parts.
function readIdlePeriod(period) {
  const parts = period.parts.map(({ after, duration, cause, process }) => {
    const start = period.start + after;
    return { start, end: start + duration, cause, process };
  });
  return { ...period, end: period.start + period.duration, parts };
}

// Converts the test columns to one object per test, in order of start time.
function readTests(columns, figures) {
  const keys = Object.keys(columns);
  const figureKeys = figures.filter(({ unit }) => unit === "B").map(({ key }) => key);
  const sizeKeys = [...figureKeys, "needOnGpu", "mainMemory", "memoryChange"].filter((key) => key in columns);
  return columns.id.map((id, index) => {
    const test = { index, lowerId: id.toLowerCase() };
    for (const key of keys) test[key] = columns[key][index];
    for (const key of sizeKeys) {
      if (test[key] !== null) test[key] = Math.sign(test[key]) * decodeSize(Math.abs(test[key]));
    }
    test.end = test.start + test.duration;
    test.gpu = test.devices[0] ?? null;
    return test;
  });
}

// Says why a device has no value for a metric at a time.
function whyUnknown(device, scene, time) {
  const index = device.steps.indexAt(time);
  if (index !== null) {
    const status = device.steps.value("status", index);
    return status === null ? "the driver did not give it" : scene.statuses[status];
  }
  const gap = device.gaps.find((candidate) => covers(candidate, time));
  if (!gap) return "no sample was taken";
  return `no sample for ${formatDuration(lengthOf(gap))} (${gap.reason})`;
}
