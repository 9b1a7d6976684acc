"""Tells the lines that are printed while a program fails from those that show that it went on."""

import re

_TEXTS = (
    # Stacks, in Python and in native code.
    r"^(?:\s|#|[^A-Za-z]*$)|frame #|most recent call|Extension modules:|above exception",
    "Exception raised from",
    r"\[0x[\da-f]+\]$|\] Signal(?: code)?: |^\[(?:New LWP|Thread debugging|Inferior) |libthread_db",
    # What programs and their libraries say as they end.
    r"(?i:\bwarn|\bexit|\babort|\bterminat|\bkill|\bshut(?:ting )?down|\bcleaning up)",
    r"Warning\b|\b[WE]\d{3,4} |NCCL INFO|^wandb:|HYDRA_FULL_ERROR|Finished server process",
    # What shells, launchers and build tools say of a command that has failed.
    r"^(?:real|user|sys)\s+\d|^\++ (?:local )?\w+=\d+$|`conda run ",
    r"\*\*\*|^Failures:|Root Cause|^\[[A-Z_]+\] $|Test +#\d+: ",
    r"^<end of output>|^Test time =|^CMake Error|ninja: build stopped|Test (?:CUDA |NCCL )?failure ",
    # The later lines of PyTorch's, JAX's and llama.cpp's errors.
    r"asynchronously reported|CUDA_LAUNCH_BLOCKING|AMD_SERIALIZE_KERNEL|_DSA`|Search for `|^[\w ()]+ : +\d",
    r"^BufferAssignment |^Peak buffers:|JAX_TRACEBACK_FILTERING",
    r"(?:failed|unable) to (?:allocate|load|create|init)|error loading model|_init\(\) failed|GGML_ASSERT",
)
_AFTERMATH = re.compile("|".join(_TEXTS))


def is_aftermath(line: str) -> bool:
    """Whether a line may follow the error that ends a program, and so is no sign that it went on."""
    return _AFTERMATH.search(line) is not None
