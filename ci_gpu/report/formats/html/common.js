// What the other scripts share. Times are milliseconds, and unknown is null. Text never becomes markup.

const UNKNOWN = "unknown";
const KIB = 2 ** 10, MIB = 2 ** 20, GIB = 2 ** 30;

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const hasFailed = (test) => ["failed", "error", "unfinished"].includes(test.outcome);
const covers = (time) => (span) => span.start <= time && time <= span.end;
const distance = (span, time) => Math.max(span.start - time, time - span.end, 0);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// A half goes to the even digit, as in the page's text, which Python wrote.
function round(value, decimals = 0) {
  const scaled = value * 10 ** decimals, up = Math.round(scaled);
  return ((up - scaled === 0.5 && up % 2 ? up - 1 : up) / 10 ** decimals).toFixed(decimals);
}

function formatSize(bytes) {
  if (bytes === null) return UNKNOWN;
  if (bytes >= GIB) return `${round(bytes / GIB, 1)} GiB`;
  if (bytes >= MIB || bytes === 0) return `${round(bytes / MIB)} MiB`;
  return bytes >= KIB ? `${round(bytes / KIB)} KiB` : `${round(bytes)} B`;
}

const formatRate = (bytes) => (bytes === null ? UNKNOWN : `${formatSize(bytes)}/s`);

function formatCores(cores) {
  if (cores === null) return UNKNOWN;
  const figure = cores > 0 && cores < 0.005 ? "<0.01" : String(Number(round(cores, cores >= 0.95 ? 1 : 2)));
  return `${figure} ${figure === "1" ? "core" : "cores"}`;
}

function formatPercent(value) {
  if (value === null) return UNKNOWN;
  return value > 0 && value <= 0.5 ? "<1%" : `${round(value)}%`;
}

function formatTime(ms, decimals = ms < 59_950 ? 1 : 0) {
  const total = Number(round(ms / 1000, decimals));
  const hours = Math.floor(total / 3600), minutes = Math.floor(total / 60) % 60;
  const seconds = (total % 60).toFixed(decimals);
  if (total < 60) return `${seconds}s`;
  const padded = total % 60 < 10 ? `0${seconds}` : seconds;
  return hours ? `${hours}h${String(minutes).padStart(2, "0")}m${padded}s` : `${minutes}m${padded}s`;
}

const formatDuration = (ms) => (ms < 1000 ? `${ms || "<1"}ms` : formatTime(ms));

// "tests/test_a.py::test_b[1]" as "b[1]", for a bar.
const shortName = (id) => id.replace(/^[^[]*::(test_)?/, "");
