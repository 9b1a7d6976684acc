"""The ways in which lists of processes differ between versions of the driver."""


def lists_local_pids(version: str | None) -> bool:
    """Whether the driver reports pids in the caller's PID namespace. Older drivers report host pids."""
    return _numbers(version) >= (535, 113)


def garbles_process_lists(version: str | None) -> bool:
    """Whether only a process list's first entry is readable.

    These drivers enlarged the entry struct without changing the function's version.
    """
    return (535, 43) <= _numbers(version) < (535, 98)


def _numbers(version: str | None) -> tuple[int, ...]:
    if version is None:
        return ()
    return tuple(int(part) for part in version.split(".") if part.isdecimal())
