// What was known at the cursor, in words. Each line is a label and a text.

const MOST_NAMED = 16;
const NARROW_PX = 500;

function describeTime(steps, place, time) {
  if (place === null) return ["Time", formatTime(time)];
  const [start, end] = [steps.starts[place], steps.ends[place]];
  const decimals = end - start < 950 ? 2 : undefined;
  return ["Time", `${formatTime(start, decimals)} to ${formatTime(end, decimals)}`];
}

function describeDevice(device, chart) {
  const { scene, view } = chart, time = view.cursor, { steps } = device, place = steps.placeAt(time);
  const [mean, highest, bytes] = ["utilization", "highest", "memory"].map((key) => steps.value(key, place));
  const why = whyUnknown(device, scene, time), partly = steps.partial[place] ? ", partly unknown" : "";
  const known = (value, text) => (value === null ? `${UNKNOWN}: ${why}` : text + partly);
  const lines = [["Device", device.label], describeTime(steps, place, time)];
  if (place === null) lines.push(["Unknown", why]);
  else {
    const burst = highest > mean ? `, highest ${formatPercent(highest)}` : "";
    lines.push(["Utilization", known(mean, formatPercent(mean) + burst)], ["Memory", known(bytes, formatSize(bytes))]);
  }
  for (const { key, label, unit } of scene.gauges) {
    const value = steps.value(key, place), format = { "B/s": formatRate, "%": formatPercent }[unit];
    if (value !== null) lines.push([label, format?.(value) ?? `${round(value)} ${unit}`]);
  }
  const faults = chart.within(device.faults, time);
  return [...lines, ...someOf("Fault", faults, (fault) => fault.message), ...describeWork(chart, device)];
}

// The device's own tests come first. Names lose their folders, or on a phone their files, to leave the chart in view.
function describeWork(chart, device) {
  const { scene, view } = chart, now = covers(view.cursor), isOwn = (test) => test.devices.includes(device?.place);
  const name = chart.width < NARROW_PX ? shortName : (id) => id.replace(/^[^[:]*\/(?=.*::)/, "");
  return [
    ...someOf("Phase", scene.phases.filter(now), (phase) => phase.name),
    ...someOf("Idle", chart.idleStretches().filter(now).slice(0, 1), describeIdle),
    ...someOf("Test", scene.tests.filter(now).sort((a, b) => isOwn(b) - isOwn(a)), (test) => {
      const id = name(test.id);
      return `${id.length > 90 ? `…${id.slice(-90)}` : id} (${testFacts(test, scene)})`;
    }),
  ];
}

function testFacts(test, scene) {
  return [devicesOf(test, scene), test.outcome, `need ${formatSize(test.needBytes)}`].filter(Boolean).join(", ");
}

function someOf(label, items, describe) {
  const lines = items.slice(0, MOST_NAMED).map((item, place) => [place ? "" : label, describe(item)]);
  return items.length > MOST_NAMED ? [...lines, ["", `and ${items.length - MOST_NAMED} more`]] : lines;
}

// Below the chart, so as not to hide it, or above if the window ends there.
function showReadout(chart) {
  const readout = byId("readout");
  const lines = chart && chart.view.cursor !== null ? chart.describe() : [];
  readout.replaceChildren(...lines.map(([label, text]) => element("p", element("span", label), text)));
  if (!lines.length) return;
  const box = chart.canvas.getBoundingClientRect(), { offsetWidth: width, offsetHeight: height } = readout;
  const x = box.left + chart.x(chart.view.cursor), room = document.documentElement.clientWidth - width - 8;
  const top = box.bottom + height + 8 <= innerHeight ? box.bottom : box.top - height;
  // Where it fits neither below nor above, it stands aside of the cursor.
  const left = top >= 8 ? x - width / 2 : x + 24 <= room ? x + 24 : x - width - 24;
  readout.style.left = `${clamp(left, 8, room)}px`;
  readout.style.top = `${Math.max(Math.min(top, innerHeight - height - 8), 8)}px`;
}
