"""The cause `environment`: the node, the container or the network did not give the job what it needs."""

from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

from ci_gpu.analysis.observations import FailureReport
from ci_gpu.analysis.verdict.failed_run import FailedRun, ranks_of, subject_of, time_of
from ci_gpu.model.devices import cuda_version_of, format_cuda_version
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.units import format_size
from ci_gpu.report.types import DeviceReport, Verdict
from ci_gpu.settings.thresholds import is_exclusive


class _Explanation(NamedTuple):
    """What went wrong, as the rest of a sentence, followed by the evidence and the advice."""

    text: str
    retry: bool = False
    uuids: tuple[str, ...] = ()


def verdict(failed: FailedRun) -> Verdict | None:
    """Explains the first cause, if that is a known fault of the job's environment."""
    failures = failed.caused_by(*_EXPLAINERS)
    if not failures:
        return None
    error = failures[0].error
    explanation = _EXPLAINERS[error.failure](failed, failures[0])
    tests = failed.tests_of(failures)
    message = f"{subject_of(error)} {explanation.text}"
    if error.test and len(tests) > 1:
        names = listing(list(map(quoted, tests[1:])), 2)
        message += f" {count(len(tests) - 1, 'more test')} failed in the same way: {names}."
    other_failures = failed.other_failures([*tests, *failed.victims_of(error)])
    is_each_transient = all(_EXPLAINERS[error.failure](failed, each).retry for each in _varieties(failures))
    return Verdict(
        "environment",
        retry=is_each_transient and not other_failures,
        message=message + other_failures,
        tests=tests,
        uuids=explanation.uuids,
        kind=error.failure,
        ranks=ranks_of(failure.error for failure in failures),
        when=time_of(error),
    )


def _varieties(failures: list[FailureReport]) -> list[FailureReport]:
    """One error for each HTTP status, since a retry helps only if it helps them all."""
    return list({failure.error.http_status: failure for failure in failures}.values())


def _driver_too_old(failed: FailedRun, failure: FailureReport) -> _Explanation:
    from ci_gpu.baseline.other_nodes import newest_passing_cuda  # too heavy for the sidecar's start

    devices = failed.report.devices
    versions = [
        failure.error.driver_cuda_version,
        *map(cuda_version_of, (each.inventory for each in devices)),
    ]
    driver_version = next(iter(known(versions)), None)
    build_version = failure.error.build_cuda_version
    facts = []
    if driver_version:
        facts.append(f"the driver supports CUDA {format_cuda_version(driver_version)}")
    if build_version:
        facts.append(f"the build is for CUDA {format_cuda_version(build_version)}")
    text = "needs a newer driver than this node has" + (f": {', and '.join(facts)}." if facts else ".")
    passing_version = newest_passing_cuda(failed.report, failed.evidence.settings.baseline)
    if driver_version and passing_version and _is_enough(passing_version, driver_version, build_version):
        text += f" Main passed on a node with CUDA {format_cuda_version(passing_version)}."
        return _Explanation(f"{text} Rerun the job on another node, and update this one.", retry=True)
    return _Explanation(f"{text} Update the driver, or install a build for an older CUDA.")


def _is_enough(passing_version: int, driver_version: int, build_version: int | None) -> bool:
    """Whether another node's driver is known to be newer, and not known to be too old as well."""
    if build_version and passing_version // 1000 < build_version // 1000:
        return False  # CUDA is compatible only within a major version
    return passing_version > driver_version


def _no_kernel_image(failed: FailedRun, failure: FailureReport) -> _Explanation:
    devices = _devices_of(failed, failure)
    models = sorted(set(map(_describe_model, devices)))
    text = f"found that the build has no kernels for {listing(models) if models else 'this GPU'}."
    if failure.error.build_cuda_version:
        text += f" PyTorch is built for CUDA {format_cuda_version(failure.error.build_cuda_version)}."
    advice = "Build for that architecture, as with TORCH_CUDA_ARCH_LIST, or use another model of GPU."
    return _Explanation(f"{text} {advice}", uuids=tuple(device.uuid for device in devices))


def _describe_model(device: DeviceReport) -> str:
    if capability := device.inventory.get("compute_capability"):
        return f"{quoted(device.name)} (compute capability {quoted(capability)[1:-1]})"
    if target := device.inventory.get("gfx_target"):
        return f"{quoted(device.name)} ({quoted(target)[1:-1]})"
    return quoted(device.name)


def _no_device(failed: FailedRun, _failure: FailureReport) -> _Explanation:
    from ci_gpu.baseline.other_nodes import has_passed_on_a_gpu  # too heavy for the sidecar's start

    devices = failed.report.devices
    if devices:
        return _Explanation(
            f"found no GPU, although ci-gpu saw {count(len(devices), 'GPU')}. "
            "Check that process's CUDA_VISIBLE_DEVICES, and that its container is given the GPUs."
        )
    if failed.report.narrowed_by:
        return _Explanation(f"found no GPU, and nor did ci-gpu. Check {quoted(failed.report.narrowed_by)}.")
    text = "found no GPU, and nor did ci-gpu."
    if has_passed_on_a_gpu(failed.report, failed.evidence.settings.baseline):
        text += " Main passed on a node that has one. Rerun the job on another node, and check this one."
        return _Explanation(text, retry=True)
    return _Explanation(f"{text} Check the node's driver, and that the job's container is given the GPUs.")


def _device_busy(failed: FailedRun, failure: FailureReport) -> _Explanation:
    exclusive = [device for device in _devices_of(failed, failure) if is_exclusive(device)]
    if not exclusive:
        return _Explanation(
            "was refused by a busy GPU. Check its compute mode, and who else uses it, with nvidia-smi."
        )
    uuids = tuple(device.uuid for device in exclusive)
    mode = quoted(exclusive[0].inventory.get("compute_mode", "exclusive"))
    text = f"was refused by {failed.evidence.name(*uuids)}, whose compute mode {mode} admits one process."
    if [holding.holder for holding in failure.holdings] == ["neighbour"]:
        return _Explanation(f"{text} A neighbour had it: rerun the job on another node.", True, uuids)
    advice = "Run one process on it at a time, as --pack does, or change the mode with nvidia-smi -c DEFAULT."
    return _Explanation(f"{text} {advice}", uuids=uuids)


def _devices_of(failed: FailedRun, failure: FailureReport) -> list[DeviceReport]:
    """The failure's device, or all of the job's devices if that is unknown."""
    return [device for device in failed.report.devices if failure.uuid in (None, device.uuid)]


def _cuda_before_fork(_failed: FailedRun, _failure: FailureReport) -> _Explanation:
    return _Explanation(
        "could not use CUDA, because CUDA was started before a fork. "
        "Use the start method spawn, or keep imports and the parent from calling CUDA."
    )


def _port_in_use(_failed: FailedRun, failure: FailureReport) -> _Explanation:
    port = f"port {failure.error.port}" if failure.error.port else "a port"
    return _Explanation(
        f"could not listen on {port}, which was in use. "
        "Bind to port 0 to get a free one, or give each worker and job a port of its own."
    )


def _shared_memory_full(_failed: FailedRun, failure: FailureReport) -> _Explanation:
    size_bytes = failure.error.total_bytes
    size = f", whose size is {format_size(size_bytes)}" if size_bytes else ""
    return _Explanation(
        f"found no room in /dev/shm{size}. "
        "Enlarge it, as with Docker's --shm-size or an emptyDir in memory, or use fewer loader workers."
    )


def _disk_full(_failed: FailedRun, failure: FailureReport) -> _Explanation:
    error = failure.error
    space = ""
    if error.total_bytes and error.free_bytes is not None:
        space = f": {format_size(error.free_bytes)} of {format_size(error.total_bytes)} was free"
    return _Explanation(f"found a disk full{space}. Clear old caches and images, or use a larger disk.")


def _download(_failed: FailedRun, failure: FailureReport) -> _Explanation:
    status = failure.error.http_status
    retry_advice = "Rerun the job, and keep the file in a cache."
    if status is None:
        return _Explanation(f"lost its connection during a download. {retry_advice}", retry=True)
    text = f"got HTTP status {status} for a download."
    if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return _Explanation(f"{text} {retry_advice}", retry=True)
    return _Explanation(f"{text} Check the file's address, and the job's token.")


_EXPLAINERS: dict[str, Callable[[FailedRun, FailureReport], _Explanation]] = {
    "driver_too_old": _driver_too_old,
    "no_kernel_image": _no_kernel_image,
    "no_device": _no_device,
    "device_busy": _device_busy,
    "cuda_before_fork": _cuda_before_fork,
    "port_in_use": _port_in_use,
    "shared_memory_full": _shared_memory_full,
    "disk_full": _disk_full,
    "download": _download,
}
