"""Catches a hang while it lasts: takes the job's stacks, records them, and says at once where the job waits.

The way in is `watcher.HangWatcher`. All other modules run on its thread, and are imported there.

`analysis/hangs/` decides whether the job makes progress. `inprocess/stack_dump.py` answers one signal in
every process. `inprocess/stack_file.py` answers a second from inside C code, where a descriptor may be held.

`threads.py` chooses a thread that the signal does not disturb. A wait that the signal would cut short is left
alone, unless `callers.py` knows it to be Python's own. That holds even when the job is about to be ended,
since a hung job could otherwise go on and pass. These risks remain:

- A thread may enter a wait in the microseconds between ci-gpu's check and the signal, or its process may call
  `exec`, and then dies.
- A `sem_wait` or `sem_timedwait` of C code may fail with EINTR, since /proc shows it as any other lock.
- Where `ctypes` is linked into Python, a wait that it calls in the C library is taken for Python's own.
- A process whose main thread stays in C while another thread runs Python can get a few signals for
  `faulthandler`, which is not safe then.
- Native code that replaces the handler of just signal 53 or 55 goes unnoticed.
"""
