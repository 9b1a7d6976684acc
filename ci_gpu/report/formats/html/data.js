// Unpacks what chart_data.py has packed.

const decodeSize = (code) => (code > 1024 ? ((code - 1024) / 10) * GIB : Math.min(code * MIB, GIB - 1));

async function unpack(name) {
  const text = atob(byId(`packed-${name}`).textContent), bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

// A device's or the host's steps, in the order of their times. In a column, unknown is below 0.
class Steps {
  constructor({ wait, span, partial, ...columns }) {
    Object.assign(this, { partial, columns, length: span.length });
    this.starts = new Float64Array(span.length);
    this.ends = new Float64Array(span.length);
    for (let place = 0, time = 0; place < span.length; place++) {
      this.starts[place] = time += wait[place];
      this.ends[place] = time += span[place];
    }
    for (const [key, values] of Object.entries(columns)) {
      const decode = key === "memory" ? decodeSize : key.endsWith("_per_s") ? (kib) => kib * KIB : Number;
      columns[key] = Float64Array.from(values, (value) => decode(value));
    }
  }

  // The place of the first that ends after this time.
  search(time) {
    let low = 0, high = this.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.ends[middle] > time) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  placeAt(time) {
    const place = this.search(time);
    if (place < this.length) return this.starts[place] <= time ? place : null;
    return this.ends[place - 1] === time ? place - 1 : null;
  }

  value(key, place) {
    const value = place === null ? undefined : this.columns[key]?.[place];
    return value >= 0 ? value : null;
  }

  highest(key) {
    return this.columns[key]?.reduce((a, b) => Math.max(a, b), 0) ?? null;
  }
}

// The tests are in the order of their starts.
async function readScene() {
  const [scene, columns, steps] = await Promise.all(["scene", "tests", "steps"].map(unpack));
  const keys = Object.keys(columns), sizes = keys.filter((key) => key.endsWith("Bytes"));
  scene.tests = columns.id.map((id, place) => {
    const test = { place, end: columns.start[place] + columns.duration[place], lowerId: id.toLowerCase() };
    for (const key of keys) test[key] = columns[key][place];
    for (const key of sizes) test[key] &&= decodeSize(test[key]);
    test.gpu = test.devices[0] ?? null;
    return test;
  });
  scene.host = new Steps(steps.at(-1));
  scene.devices.forEach((device, place) => {
    const gaps = scene.gaps.filter((gap) => !gap.devices.length || gap.devices.includes(place));
    const faults = device.faults.map(({ time, message }) => ({ start: time, end: time, message }));
    Object.assign(device, { place, gaps, faults, steps: new Steps(steps[place]) });
  });
  return scene;
}

const devicesOf = (test, scene) => test.devices.map((place) => scene.devices[place].label).join(", ");

// Why a device has no value for a metric at a time.
function whyUnknown(device, scene, time) {
  const place = device.steps.placeAt(time), status = device.steps.value("status", place);
  if (place !== null) return status === null ? "the driver did not give it" : scene.statuses[status];
  const gap = device.gaps.find(covers(time));
  return gap ? `no sample for ${formatDuration(gap.end - gap.start)} (${gap.reason})` : "no sample was taken";
}
