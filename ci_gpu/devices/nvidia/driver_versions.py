"""The ways in which lists of processes differ between versions of the driver."""


def lists_local_pids(version: str | None) -> bool:
    """Whether the driver gives the pids of the caller's PID namespace. Older ones give the host's."""
    return _numbers(version) >= (535, 113)


def garbles_process_lists(version: str | None) -> bool:
    """Whether only the first entry of a list can be read. These drivers enlarged the struct in place."""
    return (535, 43) <= _numbers(version) < (535, 98)


def _numbers(version: str | None) -> tuple[int, ...]:
    if version is None:
        return ()
    return tuple(int(part) for part in version.split(".") if part.isdecimal())
