// Runs ci-gpu for a step, and speaks to the runner. Everything else is in ci_gpu/ci/github/hooks/.
'use strict';

const { spawnSync } = require('node:child_process');
const { randomUUID } = require('node:crypto');
const fs = require('node:fs');
const path = require('node:path');
const querystring = require('node:querystring');

const ROOT = path.dirname(__dirname);
const BUDGETS = ['MAX_MEMORY', 'MAX_TEST_MEMORY', 'MIN_UTILIZATION', 'FAIL_ON', 'MAX_MEMORY_GROWTH', 'MAX_TIME_GROWTH'];
const ENDED_JOB_STATUS = 70; // kill-on-stall has ended a step, so the job must fail
const TIMEOUT_MS = 10 * 60 * 1000; // a backstop: ci-gpu has shorter deadlines of its own

// Gives the text of one of the Action's inputs, which is empty if it is not set.
function input(name) {
  return (process.env[`INPUT_${name.toUpperCase()}`] || '').trim();
}

// Prints a workflow command for the runner, such as `warning` or `add-mask`.
function tell(command, text) {
  const escaped = text.replaceAll('%', '%25').replaceAll('\r', '%0D').replaceAll('\n', '%0A');
  console.log(`::${command}::${escaped}`);
}

// Has the runner hide the input `headers` in the log.
// It hides only whole matches, so each part that could be shown alone needs a mask of its own.
function maskHeaders() {
  const headers = input('headers');
  const values = headers.split(/[,\r\n]/).map((entry) => entry.replace(/^[\w.\s-]*[=:]/, '').trim());
  const decoded = values.map((value) => querystring.unescape(value));
  const tokens = decoded.map((value) => value.split(/\s+/).pop());
  // Masking a value such as "1" would blank that digit in the whole log.
  const parts = [...values, ...decoded, ...tokens].filter((part) => part.length >= 6);
  for (const secret of new Set([headers, ...parts])) {
    if (secret) tell('add-mask', secret);
  }
}

// Gives the names of all inputs in action.yml.
function declaredInputs() {
  const action = fs.readFileSync(path.join(ROOT, 'action.yml'), 'utf8');
  const inputsSection = action.split(/^(?:in|out)puts:/m)[1];
  return [...inputsSection.matchAll(/^ {2}([a-z-]+):/gm)].map(([, name]) => name);
}

// Gives the variables for ci-gpu: the step's own, and a CI_GPU_ variable for each input.
function environment() {
  const env = { ...process.env };
  for (const name of declaredInputs()) {
    if (input(name)) env[`CI_GPU_${name.toUpperCase().replaceAll('-', '_')}`] = input(name);
  }
  return env;
}

// Whether an input or a variable sets a limit, by which ci-gpu may fail the job.
function hasBudget() {
  const env = environment();
  return BUDGETS.some((name) => (env[`CI_GPU_${name}`] || '').trim());
}

function isProgram(file) {
  try {
    fs.accessSync(file, fs.constants.X_OK);
    return fs.statSync(file).isFile();
  } catch {
    return false;
  }
}

// Finds ci-gpu on PATH, or else the launcher in the Action's own checkout.
function findProgram() {
  const onPath = (process.env.PATH || '').split(path.delimiter).map((folder) => path.resolve(folder, 'ci-gpu'));
  return onPath.find(isProgram) || path.join(ROOT, 'scripts', 'ci-gpu');
}

// Runs ci-gpu, and says whether it succeeded. Its stdout goes to the log, and its stderr becomes one annotation.
function run(program, args, levelOnFailure = 'warning') {
  const { stdout, stderr, status, signal, error } = spawnSync(program, args, {
    env: environment(),
    stdio: ['ignore', 'pipe', 'pipe'],
    encoding: 'utf8',
    timeout: TIMEOUT_MS,
    maxBuffer: Infinity,
  });
  if (stdout) {
    const token = randomUUID(); // between the two, the runner obeys no workflow command
    console.log(`::stop-commands::${token}\n${stdout.trimEnd()}\n::${token}::`);
  }
  const message = (stderr || '').trim();
  if (status === 0) {
    if (message) tell('warning', message);
    return true;
  }
  const cause = error ? error.message : `ended with ${signal || status}`;
  if (status === ENDED_JOB_STATUS) process.exitCode = 1;
  tell(status === ENDED_JOB_STATUS ? 'error' : levelOnFailure, message || `ci-gpu: ${cause}`);
  return false;
}

// Runs a command that checks the budget. A budget fails the job if it is exceeded or could not be checked.
function stop(program, command) {
  if (!hasBudget()) {
    run(program, [command]);
  } else if (!run(program, [command], 'error')) {
    process.exitCode = 1;
  }
}

// Runs the body of a step, with secrets masked. An error in it is only a warning.
function step(body) {
  try {
    maskHeaders();
    body();
  } catch (error) {
    tell('warning', `ci-gpu: ${error.message}`);
  }
}

module.exports = { declaredInputs, findProgram, hasBudget, input, run, step, stop, tell };
