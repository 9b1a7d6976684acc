// The readout: a tooltip with the values at the cursor. Each of its lines is a [label, text] pair.

const MOST_NAMED = 16;
const MOST_NAME_CHARACTERS = 90;
const NARROW_PX = 500; // a narrower chart is on a phone
const WINDOW_MARGIN_PX = 8;
const ASIDE_PX = 24; // the distance from the cursor, when the readout is beside it

// The line for the time of the step at the cursor, or for the cursor's own time in a gap.
function describeTime(steps, index, time) {
  if (index === null) return ["Time", formatTime(time)];
  const start = steps.starts[index];
  const end = steps.ends[index];
  const decimals = end - start < 950 ? 2 : undefined;
  return ["Time", `${formatTime(start, decimals)} to ${formatTime(end, decimals)}`];
}

// All the lines for a device.
function describeDevice(device, chart) {
  const { scene } = chart;
  const time = chart.view.cursor;
  const index = device.steps.indexAt(time);
  const reason = whyUnknown(device, scene, time);
  const lines = [["Device", device.label], describeTime(device.steps, index, time)];
  if (index === null) lines.push(["Unknown", reason]);
  else lines.push(...describeUse(device.steps, index, reason));
  for (const { key, label, unit } of scene.gauges) {
    const value = device.steps.value(key, index);
    if (value !== null) lines.push([label, formatAmount(value, unit)]);
  }
  const faults = chart.within(device.faults, time);
  lines.push(...linesOfSome("Fault", faults, (fault) => fault.message));
  lines.push(...describeWork(chart, device));
  return lines;
}

// The lines for a step's utilization and memory. `reason` is why either may be unknown.
function describeUse(steps, index, reason) {
  const mean = steps.value("utilization", index);
  const highest = steps.value("highest", index);
  const bytes = steps.value("memory", index);
  const unknown = `${UNKNOWN}: ${reason}`;
  const caveat = steps.partial[index] ? ", partly unknown" : "";
  const burst = highest > mean ? `, highest ${formatPercent(highest)}` : "";
  return [
    ["Utilization", mean === null ? unknown : formatPercent(mean) + burst + caveat],
    ["Memory", bytes === null ? unknown : formatSize(bytes) + caveat],
  ];
}

// The lines for the phases, the idle period and the tests at the cursor. A device's own tests come first.
function describeWork(chart, device) {
  const { scene } = chart;
  const isAtCursor = (span) => covers(span, chart.view.cursor);
  const isOwn = (test) => test.devices.includes(device?.index);
  const tests = scene.tests.filter(isAtCursor).sort((first, second) => isOwn(second) - isOwn(first));
  const describeTest = (test) => `${nameInReadout(test.id, chart.width)} (${testFacts(test, scene)})`;
  return [
    ...linesOfSome("Phase", scene.phases.filter(isAtCursor), (phase) => phase.name),
    ...chart.idle.describe(chart.view.cursor, device?.idle),
    ...linesOfSome("Test", tests, describeTest),
  ];
}

// A test's name without its folders, or on a phone without its file, so that the chart stays in view.
function nameInReadout(id, chartWidth) {
  const name = chartWidth < NARROW_PX ? shortName(id) : id.replace(/^[^[:]*\/(?=.*::)/, "");
  return name.length > MOST_NAME_CHARACTERS ? `…${name.slice(-MOST_NAME_CHARACTERS)}` : name;
}

// A test's rank, its devices, its outcome, and each figure that is declared with a readout.
function testFacts(test, scene) {
  const facts = test.devices.map((index) => scene.devices[index].label);
  if (test.rank !== null) facts.unshift(`rank ${test.rank}`);
  facts.push(test.outcome);
  for (const { key, unit, readout, isAlwaysShown } of scene.testFigures) {
    const isShown = isAlwaysShown || test[key] !== null;
    if (readout && isShown) facts.push(`${readout} ${formatAmount(test[key], unit)}`);
  }
  return facts.join(", ");
}

// Returns a line for each of the first few items, under one label, and a last line that counts the rest.
function linesOfSome(label, items, describe) {
  const lines = items.slice(0, MOST_NAMED).map((item, index) => [index === 0 ? label : "", describe(item)]);
  if (items.length > MOST_NAMED) lines.push(["", `and ${items.length - MOST_NAMED} more`]);
  return lines;
}

// Fills the readout for a chart. Without a chart or a cursor it is emptied, which hides it.
function showReadout(chart) {
  const readout = byId("readout");
  if (!chart || chart.view.cursor === null) {
    readout.replaceChildren();
    return;
  }
  const paragraphs = chart.describe().map(([label, text]) => element("p", element("span", label), text));
  readout.replaceChildren(...paragraphs);
  placeReadout(readout, chart);
}

// Puts the readout below the chart so as not to hide it, or else above it, or else beside the cursor.
function placeReadout(readout, chart) {
  const chartBox = chart.canvas.getBoundingClientRect();
  const width = readout.offsetWidth;
  const height = readout.offsetHeight;
  const mostLeft = document.documentElement.clientWidth - width - WINDOW_MARGIN_PX;
  const mostTop = innerHeight - height - WINDOW_MARGIN_PX;
  const cursorX = chartBox.left + chart.x(chart.view.cursor);
  const top = chartBox.bottom <= mostTop ? chartBox.bottom : chartBox.top - height;
  let left = cursorX - width / 2;
  if (top < WINDOW_MARGIN_PX) {
    const fitsOnTheRight = cursorX + ASIDE_PX <= mostLeft;
    left = fitsOnTheRight ? cursorX + ASIDE_PX : cursorX - width - ASIDE_PX;
  }
  readout.style.left = `${clamp(left, WINDOW_MARGIN_PX, mostLeft)}px`;
  readout.style.top = `${Math.max(Math.min(top, mostTop), WINDOW_MARGIN_PX)}px`;
}
