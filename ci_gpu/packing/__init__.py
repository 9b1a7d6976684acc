"""Starts a test only when its memory fits on the devices. docs/pack.md has the rules that users see.

The way in is `plugin`, which adds packing to a pytest session. The modules here are copied into the job's
Python, so they follow the rules of `inprocess`. The modules in `outside/` and `plan/` run only in ci-gpu's
own processes.

    feed, ledger           the files that a job's processes share
    bookings, booker       when a test may start
    packer, attempts       the hooks of a process that runs tests
    controller, scheduler  the hooks of xdist's controller

A booking reserves GPU memory for one test. It is only an entry in a shared file, and allocates nothing.

A device has two numbers. Its position is its index among the job's devices. Its ordinal is one process's own
number for it, which depends on that process's mask, such as CUDA_VISIBLE_DEVICES.

A test books the most that it held in its last three runs, plus 10% or 256 MiB, whichever is more. Until main
has had a packed run, most tests book only their need, which can be too little. A pytest inside a test books
nothing. A device that packing has filled raises no `near_oom`.
"""

FOLDER = "pack"  # packing's folder within the inbox; it exists only if the sampler was started with `--pack`
