// The Action's post step, which the runner calls after the job's last step, whatever has become of that.
'use strict';

const { hasBudget, step, stop } = require('./program.js');

step(() => {
  const { STATE_program: program, STATE_start: start } = process.env;
  if (!program) return; // the main step was no start
  // A start that failed has had its one warning.
  if (start !== 'failed' || hasBudget()) stop(program, 'github-stop');
});
