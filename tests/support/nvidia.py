"""A simulated NVIDIA driver (libnvidia-ml.so.1, libcuda.so.1, nvidia-smi) that can be changed as it runs.

    nvidia = Nvidia(folder)                # or the `nvidia` fixture, which is already in `program.env`
    nvidia.install(env)                    # a process started with `env` now sees this driver
    gpu = nvidia.add_gpu(utilization=40)   # there is none to begin with
    gpu.set(memory_used_bytes=GIB)
    rule = nvidia.hang("nvmlDeviceGetPowerUsage", gpu)
    wait_for(lambda: rule.hits)
    rule.release()

A job's own process changes it too, if it has `tests` on its path (an editable install gives that):

    Nvidia.attach().gpus[0].hold(2 * GIB)  # under its own pid, until it holds 0 or ends

A call is named by its C function or a glob: "nvmlDeviceGetMemoryInfo" also means its `_v2`. "nvmlInit" and
"nvmlShutdown" are the ends of a session, "cuInit" is CUDA's start, and "nvidia-smi" is a start of the tool,
which then goes through the same calls as the library.
"""

import contextlib
import ctypes
import fcntl
import fnmatch
import mmap
import os
import re
import time
from pathlib import Path

from tests.support.nvidia_driver import layout

MIB, GIB = 1 << 20, 1 << 30
NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, DRIVER_NOT_LOADED, FUNCTION_NOT_FOUND = 3, 4, 6, 9, 13
GPU_IS_LOST, RESET_REQUIRED, BLOCKED, VERSION_MISMATCH, NOT_READY, UNKNOWN = 15, 16, 17, 18, 27, 999
XID_EVENT, UNAVAILABLE_EVENT, RECOVERY_EVENT = 0x8, 0x4000, 0x8000
LOCKING_CALLS = ("*RunningProcesses*", "nvmlDeviceGetSamples")  # each locks every GPU of the host
STATE_VARIABLE = "SIMULATED_NVIDIA_STATE"
H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "memory_total_bytes": 81559 * MIB,
    "memory_reserved_bytes": 479 * MIB,
    "temperature_c": 35,
    "power_mw": 70_000,
    "power_limit_mw": 700_000,
    "default_power_limit_mw": 700_000,
    "clock_mhz": 1980,
    "fan_percent": 30,
    "cpu_mask": 0xFF00FF,
    "gpu_instance": -1,
    "compute_instance": -1,
}


class Nvidia:
    def __init__(self, folder):
        self.folder = Path(folder)
        is_new = not (self.folder / "state").exists()
        if is_new:
            self._create_files()
        with open(self.folder / "state", "r+b") as file:
            self.state = layout.State.from_buffer(mmap.mmap(file.fileno(), 0))
        if is_new:
            self.set(driver_version="580.65.06", process_memory=1, context_bytes=300 * MIB)

    @classmethod
    def attach(cls):
        """The driver that this process was started with."""
        return cls(Path(os.environ[STATE_VARIABLE]).parent)

    def install(self, env):
        env[STATE_VARIABLE] = str(self.folder / "state")
        for variable in ("PATH", "LD_LIBRARY_PATH"):
            env[variable] = os.pathsep.join(filter(None, [str(self.folder), env.get(variable)]))
        return env

    def load(self):
        """Makes this driver the NVML of the calling process, in place of any earlier simulated one."""
        try:
            library = ctypes.CDLL("libnvidia-ml.so.1", os.RTLD_NOLOAD)
        except OSError:
            library = ctypes.CDLL(str(self.folder / "libnvidia-ml.so.1"))
        os.putenv(STATE_VARIABLE, self.folder / "state")
        library.map_state()
        os.unsetenv(STATE_VARIABLE)

    def remove(self, file):
        """Takes away "libnvidia-ml.so.1", "libcuda.so.1" or "nvidia-smi"."""
        (self.folder / file).unlink()

    def set(self, **fields):
        """`driver_version`; `process_memory`: 0 or -1 is what every process is said to hold.

        `context_bytes` is what a CUDA context takes. With a `pid_offset`, NVML's pids are those of a host,
        which mean nothing in the container that asks.

        For nvidia-smi, `unknown_field` is refused, and `cut_lines` is a pause in µs before each line's end.
        """
        _assign(self.state, fields)

    @property
    def gpus(self):
        return self._children(-1)

    def add_gpu(self, **fields):
        """An idle H100, but for `fields`. See `Gpu.set`."""
        index = len(self.gpus)
        return self._add("GPU", -1, index, H100 | {"minor": index} | fields)

    def add_gpus(self, count, **fields):
        return [self.add_gpu(**fields) for _ in range(count)]

    def hang(self, call="*", gpu=None):
        return self._rule("HANG", call, gpu)

    def crash(self, call="*", gpu=None):
        return self._rule("CRASH", call, gpu)

    def fail(self, call="*", gpu=None, error=UNKNOWN):
        return self._rule("FAIL", call, gpu, error)

    def deny(self, call="*", gpu=None):
        return self.fail(call, gpu, NO_PERMISSION)

    def unsupport(self, call="*", gpu=None):
        return self.fail(call, gpu, NOT_SUPPORTED)

    def noise(self, call="*", gpu=None, endless=False):
        """Prints on stdout and stderr."""
        return self._rule("NOISE", call, gpu, endless)

    def delay(self, call, seconds, gpu=None):
        return self._rule("DELAY", call, gpu, round(seconds * 1e6))

    def release(self):
        """Ends every hang, crash, failure, noise and delay."""
        for rule in self.state.rules[: self.state.rule_count]:
            Rule(rule).release()

    def calls(self, call="*", gpu=None):
        """How often it was called so far, by all processes."""
        rows = [self.state.counts[number] for number in _call_numbers(call)]
        return sum(row[gpu.slot] if gpu else sum(row) for row in rows)

    def locking_calls(self):
        return sum(map(self.calls, LOCKING_CALLS))

    def _create_files(self):
        from tests.support.nvidia_driver.build import TARGETS, build

        built = build()
        self.folder.mkdir(parents=True, exist_ok=True)
        for target in TARGETS:
            (self.folder / target).write_bytes((built / target).read_bytes())
            (self.folder / target).chmod(0o755)
        with open(self.folder / "state", "wb") as file:
            file.truncate(ctypes.sizeof(layout.State))

    @contextlib.contextmanager
    def _locked(self):
        with open(self.folder / "state") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _children(self, parent):
        units = enumerate(self.state.units[: self.state.unit_count])
        return [Gpu(self, slot) for slot, unit in units if unit.present and unit.parent == parent]

    def _add(self, prefix, parent, index, fields):
        # A free slot is used again, so that an old handle comes to mean another slice, as in the real driver.
        slot = next(slot for slot, unit in enumerate(self.state.units) if not unit.present)
        self.state.units[slot] = layout.Unit(parent=parent, index=index, cuda_visible=1)
        import uuid  # the jobs that only attach to a driver do without

        name = uuid.uuid5(uuid.NAMESPACE_OID, f"{parent}/{index}/{fields['name']}")
        gpu = Gpu(self, slot)
        gpu.set(**{"uuid": f"{prefix}-{name}"} | fields, present=1)
        self.state.unit_count = max(self.state.unit_count, slot + 1)
        return gpu

    def _rule(self, action, call, gpu, value=0):
        numbers = _call_numbers(call)
        with self._locked():
            rule = self.state.rules[self.state.rule_count]
            for number in numbers:
                rule.calls[number] = 1
            _assign(rule, {"unit": gpu.slot if gpu else -1, "value": value})
            rule.action = layout.ACTIONS.index(action)
            self.state.rule_count += 1
        return Rule(rule)


class Gpu:
    """A whole GPU or a MIG slice. Its fields can be read as attributes: `gpu.uuid`."""

    def __init__(self, nvidia, slot):
        self.nvidia, self.slot, self._unit = nvidia, slot, nvidia.state.units[slot]

    def __getattr__(self, field):
        value = getattr(self._unit, field)
        return value.decode() if isinstance(value, bytes) else value

    def set(self, **fields):
        """Any field of `layout.Unit`, such as `utilization`, `temperature_c`, `power_mw` or `throttle_bits`.

        `memory_used_bytes` belongs to no process; what processes hold comes on top. The energy counter
        follows the power. CUDA puts GPUs of a higher `speed` first, and sees only the `cuda_visible` ones.
        With `gpm` it has performance counters, such as `sm_activity`; one that is -1 is unsupported.
        """
        now_us, unit = time.monotonic_ns() // 1000, self._unit
        energy_mj = unit.energy_mj + unit.power_mw * (now_us - unit.energy_since_us) // 1_000_000
        _assign(unit, {"energy_since_us": now_us, "energy_mj": energy_mj} | fields)

    def hold(self, size_bytes, pid=None, kind="compute", mortal=True):
        """Sets what a process (this one by default) holds; 0 lets go. A real one also lets go as it ends."""
        pid = pid or os.getpid()
        holder = layout.ProcessMemory(pid, size_bytes, layout.KINDS.index(kind), mortal and _exists(pid))
        with self.nvidia._locked():
            holders = self._unit.holders
            own = [i for i, h in enumerate(holders) if (h.pid, h.kind) == (pid, holder.kind)]
            free = [i for i, h in enumerate(holders) if not h.pid or (h.mortal and not _exists(h.pid))]
            holders[(own or free)[0]] = holder if size_bytes else layout.ProcessMemory()

    def burst(self, utilization=100):
        """A moment of load that only the driver's sample ring shows."""
        self.set(burst=utilization, burst_us=time.monotonic_ns() // 1000)

    def ask_for_recovery(self, action):
        """1 is a reset, 2 a reboot, 3 a drain of P2P traffic, and 4 a drain and then a reset."""
        self.set(recovery_action=action)
        self.raise_xid(0, RECOVERY_EVENT)

    def raise_xid(self, code, event_type=XID_EVENT):
        state = self.nvidia.state
        with self.nvidia._locked():
            whole = self.slot if self.parent < 0 else self.parent
            state.xids[state.xid_count % len(state.xids)] = layout.Xid(
                whole, code, self.gpu_instance, event_type
            )
            state.xid_count += 1

    def lose(self, error=GPU_IS_LOST):
        """It falls off the bus, until the returned rule is released."""
        return self.nvidia.fail("*", self, error)

    @property
    def slices(self):
        return self.nvidia._children(self.slot)

    def add_slice(self, profile="1g.10gb", **fields):
        """Turns MIG on. Slices that are given the same `gpu_instance` share their memory."""
        index = fields.pop("index", len(self.slices))
        self.set(mig=1)
        defaults = {
            "name": f"{self.name} MIG {profile}",
            "memory_total_bytes": int(re.search(r"(\d+)gb", profile)[1]) * 1000 * MIB,
            "gpu_instance": index + 1,
        }
        return self.nvidia._add("MIG", self.slot, index, defaults | fields)

    def remove_slices(self):
        """MIG stays on until `set(mig=0)`."""
        for part in self.slices:
            part.set(present=0)


class Rule:
    def __init__(self, rule):
        self._rule = rule

    @property
    def hits(self):
        """How many calls have met it."""
        return self._rule.hits

    def release(self):
        self._rule.action = layout.ACTIONS.index("NONE")


def _exists(pid):
    return os.path.exists(f"/proc/{pid}")


def _assign(struct, fields):
    for field, value in fields.items():
        getattr(struct, field)  # refuses a misspelt field
        setattr(struct, field, value.encode() if isinstance(value, str) else value)


def _call_numbers(call):
    pattern = "nvmlInitWithFlags" if call == "nvmlInit" else call
    numbers = [
        number
        for number, name in enumerate(layout.CALLS)
        if fnmatch.fnmatchcase(name, pattern) or name.partition("_v")[0] == pattern
    ]
    assert numbers, f"the simulated driver has no call {call}"
    return numbers
