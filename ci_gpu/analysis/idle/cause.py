"""Says what the job was doing on its host while its devices were idle."""

from ci_gpu.analysis.figures import exceeds, lower_bound, reaches
from ci_gpu.analysis.host.use import is_at_quota
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import KIB, MIB
from ci_gpu.report.types import IdleCause

# A resource is unused below its QUIET threshold, and working from its BUSY threshold. Between the two, the
# evidence is inconclusive.
_CPU_QUIET_CORES = 0.08
_CPU_BUSY_CORES = 0.25
_CPU_FULL_CORES = 0.7  # more CPU than a transfer alone would use
_DISK_QUIET_BYTES_PER_S = 256 * KIB
_DISK_BUSY_BYTES_PER_S = MIB
_DISK_QUIET_WAIT_PERCENT = 10
_DISK_BUSY_WAIT_PERCENT = 50
_NETWORK_QUIET_BYTES_PER_S = 16 * KIB
_NETWORK_BUSY_BYTES_PER_S = 48 * KIB

# Transfer rates per CPU core in use. Up to BY_PRODUCT, the transfer is a side effect of CPU work. From
# EXPLAINS_CPU, the CPU use is a side effect of the transfer.
_DISK_BY_PRODUCT_BYTES_PER_S = 30 * MIB
_DISK_EXPLAINS_CPU_BYTES_PER_S = 100 * MIB
_NETWORK_BY_PRODUCT_BYTES_PER_S = MIB
_NETWORK_EXPLAINS_CPU_BYTES_PER_S = 10 * MIB

# The bytes that a download writes to disk per byte received: a range if it only saves them, and a maximum if
# it also unpacks them.
_LEAST_WRITTEN_PER_RECEIVED = 0.7
_MOST_WRITTEN_PER_RECEIVED = 1.3
_MOST_UNPACKED_PER_RECEIVED = 20


def idle_cause(host: HostSample) -> IdleCause:
    """Names the one resource that explains what the others show, or else answers "unknown"."""
    if host.cpu_cores is None:
        return "unknown"
    load = _HostLoad(host, host.cpu_cores)
    if load.is_cpu_busy and load.are_transfers_by_products():
        return "cpu" if load.is_surely_cpu() else "unknown"
    if reaches(load.network_bytes_per_s, _NETWORK_BUSY_BYTES_PER_S):
        return "network" if load.is_surely_network() else "unknown"
    if load.is_disk_busy():
        return "disk" if load.is_surely_disk() else "unknown"
    return "waiting" if load.is_quiet() else "unknown"


def is_cpu_busy(host: HostSample) -> bool:
    """Whether the job is known to have kept its CPU busy."""
    return reaches(host.cpu_cores, _CPU_BUSY_CORES) or is_at_quota(host)


def is_transferring(host: HostSample) -> bool:
    """Whether the job is known to have kept its disk or its network busy."""
    if reaches(host.disk_bytes_per_s, _DISK_BUSY_BYTES_PER_S):
        return True
    return reaches(_own_network_bytes_per_s(host), _NETWORK_BUSY_BYTES_PER_S)


def transfer_bytes_per_s(host: HostSample, cause: IdleCause) -> float | None:
    """The rate of the disk or of the network, whichever is the cause. None for any other cause."""
    if cause == "disk":
        return host.disk_bytes_per_s
    if cause == "network":
        return _own_network_bytes_per_s(host)
    return None


class _HostLoad:
    """The checks that distinguish the idle causes, for a sample whose CPU use is known."""

    def __init__(self, host: HostSample, cores: float) -> None:
        self.is_cpu_busy = is_cpu_busy(host)
        self.network_bytes_per_s = _own_network_bytes_per_s(host)
        self._host = host
        self._cores = cores
        self._disk_bytes_per_s = host.disk_bytes_per_s
        self._waits_for_disk = reaches(host.disk_wait_percent, _DISK_BUSY_WAIT_PERCENT)

    def are_transfers_by_products(self) -> bool:
        """Whether disk and network traffic are low enough to be side effects of the CPU work."""
        if exceeds(self._disk_bytes_per_s, self._cores * _DISK_BY_PRODUCT_BYTES_PER_S):
            return False
        return not exceeds(self.network_bytes_per_s, self._cores * _NETWORK_BY_PRODUCT_BYTES_PER_S)

    def is_surely_cpu(self) -> bool:
        if self._waits_for_disk and self._cores <= 1:
            return False
        if self._cores >= _CPU_FULL_CORES or is_at_quota(self._host):
            return True
        # A fraction of a core could be the cost of an unmeasured transfer, so require both rates to be known.
        return None not in (self._disk_bytes_per_s, self.network_bytes_per_s)

    def is_surely_network(self) -> bool:
        if self._waits_for_disk:
            return False
        if not self._explains_cpu(self.network_bytes_per_s, _NETWORK_EXPLAINS_CPU_BYTES_PER_S):
            return False
        return self._may_be_download(self.network_bytes_per_s)

    def is_disk_busy(self) -> bool:
        if self._waits_for_disk:
            return exceeds(self._disk_bytes_per_s, 0)
        return reaches(self._disk_bytes_per_s, _DISK_BUSY_BYTES_PER_S)

    def is_surely_disk(self) -> bool:
        if self._waits_for_disk:
            return True
        if self._may_be_download(self._host.shared_network_bytes_per_s):
            return False
        return self._explains_cpu(self._disk_bytes_per_s, _DISK_EXPLAINS_CPU_BYTES_PER_S)

    def is_quiet(self) -> bool:
        """Whether every resource is known to have been unused."""
        if self._host.misses_work:
            return False
        figures = (
            (self._cores, _CPU_QUIET_CORES),
            (self._disk_bytes_per_s, _DISK_QUIET_BYTES_PER_S),
            (self._host.disk_wait_percent, _DISK_QUIET_WAIT_PERCENT),
            (self.network_bytes_per_s, _NETWORK_QUIET_BYTES_PER_S),
        )
        return all(figure is not None and figure < quiet for figure, quiet in figures)

    def _explains_cpu(self, bytes_per_s: float | None, bytes_per_core_s: int) -> bool:
        """Whether a transfer at this rate accounts for the CPU use."""
        if not self.is_cpu_busy:
            return True
        return reaches(bytes_per_s, self._cores * bytes_per_core_s)

    def _may_be_download(self, network_bytes_per_s: float | None) -> bool:
        """Whether the network is busy, and disk traffic is no more than saving and unpacking would cause."""
        if network_bytes_per_s is None or network_bytes_per_s < _NETWORK_BUSY_BYTES_PER_S:
            return False
        most_read_bytes_per_s = max(2 * network_bytes_per_s, _DISK_QUIET_BYTES_PER_S)
        if exceeds(self._host.disk_read_bytes_per_s, most_read_bytes_per_s):
            return False
        most_written_bytes_per_s = network_bytes_per_s * _MOST_UNPACKED_PER_RECEIVED
        return not exceeds(self._host.disk_written_bytes_per_s, most_written_bytes_per_s)


def _own_network_bytes_per_s(host: HostSample) -> float | None:
    """The job's own network traffic, or None if that is unknown.

    A figure shared with neighbours is usable only if it is low, or if the job's disk writes match it.
    """
    own = host.network_bytes_per_s
    shared = host.shared_network_bytes_per_s
    if shared is None or reaches(own, _NETWORK_BUSY_BYTES_PER_S):
        return own
    # Low shared traffic is an upper bound on the job's part of it. If `own` is unknown, the shared figure
    # includes all of the job's traffic.
    if shared < _NETWORK_QUIET_BYTES_PER_S:
        return shared + lower_bound(own)
    if host.cpu_cores == 0:  # no process ran, so none of the shared traffic is the job's
        return lower_bound(own)
    written = host.disk_written_bytes_per_s
    if written is None:
        return None
    is_matched = _LEAST_WRITTEN_PER_RECEIVED * shared <= written <= _MOST_WRITTEN_PER_RECEIVED * shared
    return shared if is_matched else None
