"""Catches a hang while it lasts: takes the job's stacks, records them, and says at once where the job waits.

The way in is `watcher.HangWatcher`. All other modules run on its thread, and are imported there.

`analysis/hangs/` decides whether the job makes progress, and `inprocess/stack_dump.py` answers the signals
into a file. The hook opens that file at its start, because a process that is stuck in C code cannot open one.
A pipe would be an unknown descriptor too, and stderr is the job's.

`threads.py` chooses the thread that a signal disturbs least. These risks remain:

- If there is no safer thread, a `poll` of C code may fail with EINTR. Where ptrace is refused, a `sleep` of C
  code may end early.
- A process whose main thread stays in C while another thread runs Python can get a few signals for
  `faulthandler`, which is not safe then.
- Native code that replaces the handler of just signal 53 or 55 goes unnoticed.
- A process dies if it calls `exec` in the microseconds between ci-gpu's check and the signal.
"""
