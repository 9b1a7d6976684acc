// Runs ci-gpu for a step, and speaks to the runner. Everything else is in ci_gpu/ci/github/hooks/.
'use strict';

const { spawnSync } = require('node:child_process');
const { randomUUID } = require('node:crypto');
const fs = require('node:fs');
const path = require('node:path');
const querystring = require('node:querystring');

const ROOT = path.dirname(__dirname);
const BUDGETS = ['MAX_MEMORY', 'MAX_TEST_MEMORY', 'MIN_UTILIZATION', 'FAIL_ON', 'MAX_MEMORY_GROWTH', 'MAX_TIME_GROWTH'];
const BACKSTOP_MS = 10 * 60 * 1000;

function input(name) {
  return (process.env[`INPUT_${name.toUpperCase()}`] || '').trim();
}

function tell(command, text) {
  const escaped = text.replaceAll('%', '%25').replaceAll('\r', '%0D').replaceAll('\n', '%0A');
  console.log(`::${command}::${escaped}`);
}

// The runner hides only whole matches, so each part that could be shown alone needs a mask of its own.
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

function declaredInputs() {
  const declared = fs.readFileSync(path.join(ROOT, 'action.yml'), 'utf8').split(/^(?:in|out)puts:/m)[1];
  return [...declared.matchAll(/^ {2}([a-z-]+):/gm)].map(([, name]) => name);
}

// Each input becomes its CI_GPU_ variable.
function environment() {
  const env = { ...process.env };
  for (const name of declaredInputs()) {
    if (input(name)) env[`CI_GPU_${name.toUpperCase().replaceAll('-', '_')}`] = input(name);
  }
  return env;
}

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

function findProgram() {
  const onPath = (process.env.PATH || '').split(path.delimiter).map((folder) => path.resolve(folder, 'ci-gpu'));
  return onPath.find(isProgram) || path.join(ROOT, 'scripts', 'ci-gpu');
}

// Says whether it succeeded. Its stdout goes to the log, and its stderr becomes one annotation.
function run(program, args, levelOnFailure = 'warning') {
  const { stdout, stderr, status, signal, error } = spawnSync(program, args, {
    env: environment(),
    stdio: ['ignore', 'pipe', 'pipe'],
    encoding: 'utf8',
    timeout: BACKSTOP_MS,
    maxBuffer: Infinity,
  });
  if (stdout) {
    const token = randomUUID();
    console.log(`::stop-commands::${token}\n${stdout.trimEnd()}\n::${token}::`);
  }
  const ending = status === 0 ? '' : `ci-gpu: ${error ? error.message : `ended with ${signal || status}`}`;
  const warning = (stderr || '').trim() || ending;
  if (warning) tell(status === 0 ? 'warning' : levelOnFailure, warning);
  return status === 0;
}

// Only a budget may fail the job. One that could not be checked does.
function stop(program, command) {
  const gated = hasBudget();
  if (!run(program, [command], gated ? 'error' : 'warning') && gated) process.exitCode = 1;
}

function step(body) {
  try {
    maskHeaders();
    body();
  } catch (error) {
    tell('warning', `ci-gpu: ${error.message}`);
  }
}

module.exports = { declaredInputs, findProgram, hasBudget, input, run, step, stop, tell };
