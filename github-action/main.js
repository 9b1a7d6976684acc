// The Action's main step. By the input `command` it starts sampling, stops it early, or makes a build's overview.
'use strict';

const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { declaredInputs, findProgram, hasBudget, input, run, step, stop, tell } = require('./program.js');

const USED_BY_STOP = /^(command|dir|disabled|stall-after|price-per-hour|sizes|ignore|baseline|fail-on|m(in|ax)-.*|github-.*)$/;

// Appends an assignment to one of the runner's files, such as GITHUB_ENV.
function assign(file, name, value) {
  fs.appendFileSync(process.env[file], `${name}=${value}\n`);
}

// Puts ci-gpu on the later steps' PATH, in a folder of its own so that no Python or pip comes with it.
function putOnPath(program) {
  const folder = fs.mkdtempSync(path.join(process.env.RUNNER_TEMP || os.tmpdir(), 'ci-gpu-bin-'));
  fs.symlinkSync(program, path.join(folder, 'ci-gpu'));
  fs.appendFileSync(process.env.GITHUB_PATH, `${folder}\n`);
}

function start(program) {
  assign('GITHUB_STATE', 'program', program);
  const state = run(program, ['github-start', '--pid', String(process.ppid)]) ? 'started' : 'failed';
  // The first is for this step's post step, and the second for a `command: stop` step.
  assign('GITHUB_STATE', 'start', state);
  if (state === 'failed' || process.env._CI_GPU_STATE) assign('GITHUB_ENV', '_CI_GPU_STATE', state);
  putOnPath(program);
}

function stopEarly(program) {
  const unused = declaredInputs().filter((name) => input(name) && !USED_BY_STOP.test(name));
  if (unused.length) tell('notice', `ci-gpu: no effect on a stop step: ${unused.join(', ')}`);
  // A start that failed has had its one warning.
  if (process.env._CI_GPU_STATE !== 'failed' || hasBudget()) stop(program, 'github-early-stop');
}

step(() => {
  const program = findProgram();
  const command = input('command').toLowerCase() || 'start';
  if (command === 'stop') {
    stopEarly(program);
  } else if (command === 'start') {
    start(program);
  } else if (command === 'overview') {
    stop(program, 'github-overview');
  } else {
    tell('warning', 'ci-gpu: command: expected start, stop or overview; doing nothing');
    if (hasBudget()) process.exitCode = 1;
  }
});
