// Helpers shared by the other scripts. Times are milliseconds, and unknown is null. Text is never parsed as HTML.
//
// A "span" is any object with a `start` and an `end`, such as a test, a phase or a gap.

const UNKNOWN = "unknown";
const KIB = 2 ** 10;
const MIB = 2 ** 20;
const GIB = 2 ** 30;

// The page's element with this id, or null.
function byId(id) {
  return document.getElementById(id);
}

// Makes an element. A child that is a string becomes text.
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// The nearest number to `value` between `low` and `high`.
function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

// Whether a test is drawn as a failure.
function hasFailed(test) {
  return ["failed", "error", "unfinished"].includes(test.outcome);
}

// The span that is a single moment.
function moment(time) {
  return { start: time, end: time };
}

// How long a span lasts.
function lengthOf(span) {
  return span.end - span.start;
}

// For how long two spans overlap.
function overlap(first, second) {
  return Math.max(Math.min(first.end, second.end) - Math.max(first.start, second.start), 0);
}

// Whether a time lies in a span, including both ends.
function covers(span, time) {
  return span.start <= time && time <= span.end;
}

// How far a time is from a span. It is 0 inside it.
function distance(span, time) {
  return Math.max(span.start - time, time - span.end, 0);
}

// Formats a number with `decimals` decimals. Halves round to even, to match the text that Python rendered.
function round(value, decimals = 0) {
  const scaled = value * 10 ** decimals;
  let rounded = Math.round(scaled);
  const wasHalf = rounded - scaled === 0.5;
  if (wasHalf && rounded % 2) rounded -= 1;
  return (rounded / 10 ** decimals).toFixed(decimals);
}

// A size, as "1.5 GiB".
function formatSize(bytes) {
  if (bytes === null) return UNKNOWN;
  if (bytes >= GIB) return `${round(bytes / GIB, 1)} GiB`;
  if (bytes >= MIB || bytes === 0) return `${round(bytes / MIB)} MiB`;
  if (bytes >= KIB) return `${round(bytes / KIB)} KiB`;
  return `${round(bytes)} B`;
}

// A rate, as "20 MiB/s".
function formatRate(bytesPerSecond) {
  if (bytesPerSecond === null) return UNKNOWN;
  return `${formatSize(bytesPerSecond)}/s`;
}

// A number of CPU cores, as "0.25 cores". A non-zero value is never shown as 0.
function formatCores(cores) {
  if (cores === null) return UNKNOWN;
  if (cores > 0 && cores < 0.005) return "<0.01 cores";
  const figure = Number(round(cores, cores >= 0.95 ? 1 : 2));
  return figure === 1 ? "1 core" : `${figure} cores`;
}

// A whole percentage, as "62%". A non-zero value is never shown as 0%.
function formatPercent(value) {
  if (value === null) return UNKNOWN;
  if (value > 0 && value <= 0.5) return "<1%";
  return `${round(value)}%`;
}

const FORMATS_BY_UNIT = { B: formatSize, "B/s": formatRate, "%": formatPercent, cores: formatCores };

// Formats a figure in any unit, in the same way as `amount` in sections/amounts.py.
function formatAmount(value, unit) {
  if (unit in FORMATS_BY_UNIT) return FORMATS_BY_UNIT[unit](value);
  return value === null ? UNKNOWN : `${round(value)} ${unit}`;
}

// A time, as "12.5s", "1m02s" or "1h05m00s". By default it has a decimal if it is under a minute.
function formatTime(ms, decimals = ms < 59_950 ? 1 : 0) {
  const totalSeconds = Number(round(ms / 1000, decimals));
  const seconds = (totalSeconds % 60).toFixed(decimals);
  if (totalSeconds < 60) return `${seconds}s`;
  const paddedSeconds = totalSeconds % 60 < 10 ? `0${seconds}` : seconds;
  const minutes = Math.floor(totalSeconds / 60) % 60;
  const hours = Math.floor(totalSeconds / 3600);
  if (hours === 0) return `${minutes}m${paddedSeconds}s`;
  return `${hours}h${String(minutes).padStart(2, "0")}m${paddedSeconds}s`;
}

// A length of time, which is in milliseconds if it is under a second.
function formatDuration(ms) {
  if (ms === 0) return "<1ms";
  return ms < 1000 ? `${ms}ms` : formatTime(ms);
}

// A test's name without its file: "tests/test_a.py::test_b[1]" becomes "b[1]".
function shortName(id) {
  return id.replace(/^[^[]*::(test_)?/, "");
}
