"""Says at once that the host's memory is running out, since Kubernetes then kills the sidecar too."""

from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import Alert, Record
from ci_gpu.model.units import format_size
from ci_gpu.settings.thresholds import HOST_NEAR_OOM_FREE_SHARE, JOBS_MEMORY_SHARE
from ci_gpu.sidecar.recorder import Recorder


class MemoryAlert:
    """Raises the alert `host_near_oom`, once in a run."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._has_alerted = False

    def notice(self, record: Record) -> None:
        """Raises the alert if this record is the first to show that the job has left little memory free."""
        if type(record) is not HostSample or self._has_alerted:
            return
        held_bytes = record.memory_bytes
        free_bytes = record.memory_free_bytes
        limit_bytes = record.memory_limit_bytes
        if held_bytes is None or free_bytes is None or not limit_bytes:
            return
        if free_bytes > limit_bytes * HOST_NEAR_OOM_FREE_SHARE:
            return
        if held_bytes >= (limit_bytes - free_bytes) * JOBS_MEMORY_SHARE:
            self._has_alerted = True
            at_least = "at least " if record.memory_is_lower_bound else ""
            message = (
                f"The job holds {at_least}{format_size(held_bytes)} of the host's memory, which leaves "
                f"{format_size(free_bytes)} of its limit of {format_size(limit_bytes)}: it may be killed."
            )
            self._recorder.alert(Alert(record.time_ns, "host_near_oom", message))
