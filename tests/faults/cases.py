"""The faults. Each plays out in a scene, which then ends the job and checks all five promises.

Three faults are played by stand-ins: a traced process for one that SIGKILL does not end, a limit on file
size for a full disk, and a path under /proc for a read-only one.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.faults import driver_faults as driver
from tests.faults import host_faults as host
from tests.faults import input_faults as inputs
from tests.faults import receiver_faults as receiver
from tests.faults.scene import SECRET
from tests.support.receiver import Reply


class Case(NamedTuple):
    name: str
    play: Callable
    quick: bool
    modes: tuple


def case(name, play, *arguments, quick=False, modes=("watch", "run")):
    """A fault that yields goes on after the job has ended."""
    return Case(name, partial(play, *arguments), quick, modes)


CASES = [
    case("driver hangs at start", driver.hang_at_start, quick=True),
    case("driver hangs in a read", driver.break_reads, "hang", "timeout"),
    case("driver hangs until the end", driver.hang_until_the_end, quick=True),
    case("driver hangs as the job ends", driver.hang_as_the_job_ends),
    case("driver hangs at shutdown", driver.hang_at_shutdown, quick=True),
    case("probes survive SIGKILL", driver.unkillable_probes, quick=True),
    case("each call takes 25 ms", driver.slow_calls, 0.025, quick=True),
    case("each call takes 120 ms", driver.slow_calls, 0.12, quick=True),
    case("each call takes 1.2 s", driver.slow_calls, 1.2),
    case("driver crashes", driver.break_reads, "crash", "crash", quick=True),
    case("driver prints", driver.noise, False, quick=True),
    case("driver prints without end", driver.noise, True),
    case("tool prints without end", driver.endless_tool),
    case("one GPU is lost", driver.lost_gpu, quick=True),
    case("driver comes back", driver.driver_comes_back, quick=True),
    case("MIG is rebuilt", driver.mig_rebuilt, quick=True),
    case("receiver refuses for a while", receiver.receiver_down, True),
    case("receiver is down for the whole job", receiver.receiver_down, False, quick=True),
    case("receiver trickles", receiver.receiver_answers, "trickle", quick=True),
    *(
        case(f"receiver: {f}", receiver.receiver_answers, f)
        for f in ("silent", "reset", 307, 401, 413, 429, 500, 503)
    ),
    case("receiver rejects a part", receiver.receiver_answers, Reply(rejected=1)),
    case("receiver has a bad certificate", receiver.bad_certificate),
    case("SIGKILL of the sidecar", host.kill_sidecar, quick=True),
    case("SIGKILL of the sidecar at once", host.kill_sidecar_as_it_starts, 0),
    case("SIGKILL of the sidecar as it starts", host.kill_sidecar_as_it_starts, 0.5),
    case("SIGKILL of the sidecar as the driver opens", host.kill_sidecar_as_the_driver_opens, quick=True),
    case("SIGKILL of the sidecar in its last flush", host.kill_sidecar_in_its_last_flush, None, 0.03),
    case("SIGKILL of the sidecar in a slow last flush", host.kill_sidecar_in_its_last_flush, "silent", 1),
    case("SIGKILL of the probe", host.kill_probe),
    case("SIGKILL of the probe as it starts", host.kill_probe_as_it_starts),
    case("SIGKILL of the tool", host.kill_tool),
    case("SIGKILL of the command", host.kill_command),
    case("SIGKILL of run", host.kill_run, quick=True, modes=["run"]),
    case("SIGSTOP of run", host.freeze_run, modes=["run"]),
    case("SIGSTOP of the sidecar", host.freeze, ["sidecar"], "suspended", quick=True),
    case("SIGSTOP of the probe", host.freeze, ["probe"], "timeout"),
    case("SIGSTOP of both", host.freeze, ["sidecar", "probe"], "suspended"),
    case("SIGTERM while the start is stuck", host.cancel_a_stuck_start, modes=["run"]),
    case("two SIGTERMs", host.two_sigterms, quick=True),
    case("the clock steps", host.clock_step, quick=True),
    case("disk is full", host.full_disk, False, quick=True),
    case("disk is full for a while", host.full_disk, True),
    case("disk is read-only", host.read_only_disk),
    case("recording is removed", host.recording_removed, quick=True),
    case("no HOME", host.no_home),
    case("unprivileged user", host.unprivileged_user),
    case("closed stderr", host.closed_stderr, quick=True),
    *(case(f"stderr is a {state} pipe", host.unread_stderr, state) for state in ("broken", "full")),
    case("every setting is malformed", inputs.malformed_settings, quick=True),
    case("malformed endpoint", inputs.malformed_destination, "CI_GPU_ENDPOINT", f"htp://u:{SECRET}@[::1"),
    case("malformed headers", inputs.malformed_destination, "CI_GPU_HEADERS", f"Bearer {SECRET}"),
    case("malformed token command", inputs.malformed_destination, "CI_GPU_TOKEN_COMMAND", f"{SECRET} '"),
    case("malformed container", inputs.malformed_container),
    case("malformed sysroot", inputs.malformed_sysroot),
    case("malformed devices", inputs.malformed_scope, "CI_GPU_DEVICES", f"-1;{SECRET}", "CI_GPU_DEVICES"),
    case("limit of 256 devices", inputs.too_many_devices),
    case("limit of 4 MiB from a tool", inputs.tool_floods),
    case("limit of 1 MiB in a tool's line", inputs.tool_prints_a_huge_line),
    case("limit of 1 MiB in a message", inputs.huge_message),
    case("limit of 1 MiB in a recording's line", inputs.after_the_job, inputs.huge_line),
    case("limit of 1 GiB when writing", inputs.recording_reaches_its_limit),
    case("limit of 1 GiB when reading", inputs.after_the_job, inputs.huge_file),
    case("recording is cut", inputs.after_the_job, inputs.cut, quick=True),
    case("recording is damaged", inputs.after_the_job, inputs.damage),
    case("recording has a newer format", inputs.after_the_job, inputs.newer_format),
    case("hostile names", inputs.hostile_names),
]
