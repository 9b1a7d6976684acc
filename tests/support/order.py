"""Orders the tests so that xdist's workers keep the cores busy to the end.

xdist gives each worker an equal run of the list. A worker that has finished takes over the end of another's
run. In the order of their files, the tests that mostly wait would be left for last, with the cores idle.
"""

MOSTLY_WAITING_PATHS = (
    "tests/faults/",
    "tests/host/",
    "tests/sidecar/",
    "tests/ci/launcher/test_whole_job.py",
)


def mostly_waits(item):
    return item.nodeid.startswith(MOSTLY_WAITING_PATHS) and "program" in item.fixturenames


def waiting_tests_first(items, worker_count):
    """Half of the workers begin with the tests that mostly wait, while the other half compute."""
    waiting = [item for item in items if mostly_waits(item)]
    others = [item for item in items if not mostly_waits(item)]
    run_length = len(items) // worker_count
    waiter_count = max(worker_count // 2, 1)
    ordered = []
    for waiter in range(waiter_count):
        start = waiting[waiter::waiter_count]
        room = max(run_length - len(start), 0)
        ordered += start + others[:room]
        del others[:room]
    return ordered + others
