"""What each XID error means, and who is to blame, by the advice in NVIDIA's catalog."""

from ci_gpu.model.records import Blame

_BY_BLAME: dict[Blame, dict[int, str]] = {
    "application": {
        13: "graphics engine exception",
        31: "memory page fault",
        32: "invalid stream of commands",
        43: "the GPU stopped processing a program",
        68: "video decoder exception",
        69: "graphics engine class error",
    },
    "hardware": {
        46: "the GPU stopped processing",
        48: "double-bit ECC error",
        62: "a microcontroller halted",
        64: "faulty memory could not be retired",
        74: "NVLink error",
        79: "the GPU fell off the bus",
        94: "contained memory error",
        95: "uncontained memory error",
        110: "security fault",
        119: "the GPU's firmware did not answer",
        120: "error in the GPU's firmware",
        136: "an NVLink could not be trained",
        140: "a memory error was not recovered from",
        143: "the GPU failed to start",
        155: "NVLink error",
        156: "a faulty resource was retired",
        158: "fatal timeout",
    },
    "unknown": {
        8: "the GPU did not go idle in time",
        109: "context switch timeout",
        45: "a program's work was cleaned up early",
        63: "a faulty memory row was marked for remapping",
        92: "many corrected ECC errors",
        154: "the driver's recovery action changed",
    },
}
_XIDS = {
    code: (blame, meaning) for blame, meanings in _BY_BLAME.items() for code, meaning in meanings.items()
}
# The blame for these depends on a subcode that events do not carry. Half of the subcodes are harmless.
NVLINK_5_XIDS = range(144, 151)


def describe_xid(code: int, needs_recovery: bool = False) -> tuple[Blame, str]:
    """Returns who is to blame for an XID error, and what it means.

    `needs_recovery` says whether the driver asks for the GPU to be reset or the host to be rebooted.
    """
    if code in NVLINK_5_XIDS:
        return "hardware" if needs_recovery else "unknown", "NVLink error"
    return _XIDS.get(code, ("unknown", "see NVIDIA's list of XID errors"))
