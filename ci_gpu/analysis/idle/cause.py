"""What the job was doing on its host while its devices were idle."""

from ci_gpu.model.metrics import HostSample
from ci_gpu.report.types import IdleCause
from ci_gpu.settings import thresholds as limits

_WRITTEN_PER_RECEIVED = (0.7, 1.3)  # as a download has it
_MOST_UNPACKED_PER_RECEIVED = 20


def idle_cause(host: HostSample) -> IdleCause:
    """One resource must explain what the others show."""
    cores = host.cpu_cores
    disk = host.disk_bytes_per_s or 0
    network = _own_network_bytes_per_s(host)
    if cores is None:
        return "unknown"
    wait = host.disk_wait_percent or 0
    is_cpu_busy = cores >= limits.CPU_BUSY_CORES or is_at_quota(host)
    is_network_busy = (network or 0) >= limits.NETWORK_BUSY_BYTES_PER_S
    if is_cpu_busy and _are_by_products(cores, disk, network or 0):
        # A part of a core may also be what a transfer takes that cannot be seen.
        is_sure = (
            cores >= limits.CPU_FULL_CORES
            or is_at_quota(host)
            or None not in (host.disk_bytes_per_s, network)
        )
        return "cpu" if is_sure and (wait < limits.DISK_BUSY_WAIT_PERCENT or cores > 1) else "unknown"
    if network and is_network_busy:
        explains_cpu = not is_cpu_busy or network >= cores * limits.NETWORK_BYTES_PER_CORE_S[1]
        explains_disk = _may_be_unpacking(host, network)
        return (
            "network"
            if explains_cpu and explains_disk and wait < limits.DISK_BUSY_WAIT_PERCENT
            else "unknown"
        )
    if disk >= limits.DISK_BUSY_BYTES_PER_S or (disk and wait >= limits.DISK_BUSY_WAIT_PERCENT):
        explains_cpu = not is_cpu_busy or disk >= cores * limits.DISK_BYTES_PER_CORE_S[1]
        could_be_network = _may_be_unpacking(host, host.shared_network_bytes_per_s or 0)
        is_waited_for = wait >= limits.DISK_BUSY_WAIT_PERCENT
        return "disk" if is_waited_for or (explains_cpu and not could_be_network) else "unknown"
    return "waiting" if _is_quiet(host, network) else "unknown"


def is_at_quota(host: HostSample) -> bool:
    quota = host.cpu_quota_cores
    is_throttled = (host.cpu_throttled_percent or 0) >= limits.THROTTLED_PERIODS_PERCENT
    return bool(quota and is_throttled and (host.cpu_cores or 0) >= quota * limits.AT_QUOTA_SHARE)


def is_working(host: HostSample) -> bool:
    return (
        (host.cpu_cores or 0) >= limits.CPU_BUSY_CORES
        or is_at_quota(host)
        or (host.disk_bytes_per_s or 0) >= limits.DISK_BUSY_BYTES_PER_S
        or (_own_network_bytes_per_s(host) or 0) >= limits.NETWORK_BUSY_BYTES_PER_S
    )


def transfer_bytes_per_s(host: HostSample, cause: IdleCause) -> float | None:
    return (
        host.disk_bytes_per_s
        if cause == "disk"
        else _own_network_bytes_per_s(host)
        if cause == "network"
        else None
    )


def _own_network_bytes_per_s(host: HostSample) -> float | None:
    """A figure that neighbours share says something only if it is low, or if the job's writes match it."""
    own = host.network_bytes_per_s
    shared = host.shared_network_bytes_per_s
    if shared is None or (own or 0) >= limits.NETWORK_BUSY_BYTES_PER_S:
        return own
    if shared < limits.NETWORK_QUIET_BYTES_PER_S:
        return shared + (own or 0)
    if host.cpu_cores == 0:  # no process ran, so none sent or took anything
        return own or 0
    least, most = _WRITTEN_PER_RECEIVED
    return shared if least * shared <= (host.disk_written_bytes_per_s or 0) <= most * shared else None


def _may_be_unpacking(host: HostSample, network_bytes_per_s: float) -> bool:
    read = host.disk_read_bytes_per_s or 0
    written = host.disk_written_bytes_per_s or 0
    most_read = max(2 * network_bytes_per_s, limits.DISK_QUIET_BYTES_PER_S)
    is_busy = network_bytes_per_s >= limits.NETWORK_BUSY_BYTES_PER_S
    return is_busy and read <= most_read and written <= network_bytes_per_s * _MOST_UNPACKED_PER_RECEIVED


def _are_by_products(cores: float, disk_bytes_per_s: float, network_bytes_per_s: float) -> bool:
    return (
        disk_bytes_per_s <= cores * limits.DISK_BYTES_PER_CORE_S[0]
        and network_bytes_per_s <= cores * limits.NETWORK_BYTES_PER_CORE_S[0]
    )


def _is_quiet(host: HostSample, network_bytes_per_s: float | None) -> bool:
    figures = (
        (host.cpu_cores, limits.CPU_QUIET_CORES),
        (host.disk_bytes_per_s, limits.DISK_QUIET_BYTES_PER_S),
        (host.disk_wait_percent, limits.DISK_QUIET_WAIT_PERCENT),
        (network_bytes_per_s, limits.NETWORK_QUIET_BYTES_PER_S),
    )
    return not host.misses_work and all(value is not None and value < most for value, most in figures)
