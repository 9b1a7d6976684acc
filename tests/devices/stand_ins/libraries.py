"""Builds the C stand-ins, and sets what they answer."""

import ctypes
import importlib.metadata
import re
import subprocess
from pathlib import Path

from tests.devices.stand_ins.layouts import HELD_MIB
from tests.support.program import need_program
from tests.support.replay import write_tree

HANG = 424242
LIBRARY = -1
_SOURCES = Path(__file__).parent / "c"
_SONAMES = {"ixml": "libixml.so", "mtml": "libmtml.so.2", "dcmi": "libdcmi.so", "amd_smi": "libamd_smi.so"}


def build(name, folder):
    """Also loads it, after which this process finds it by its soname."""
    target = Path(folder, name, _SONAMES[name])
    if not target.exists():
        target.parent.mkdir(parents=True)
        sources = [
            _SOURCES / f"{name}.c",
            *([_other_amd_symbols(target.parent)] if name == "amd_smi" else []),
        ]
        flags = ["-shared", "-fPIC", "-Wall", f"-Wl,-soname,{target.name}"]
        subprocess.run([need_program("cc"), *flags, *sources, "-o", target], check=True)
        ctypes.CDLL(str(target))
    return target.parent


def _other_amd_symbols(folder):
    """The binding looks up every function as it is imported. These all answer "not supported"."""
    wrapper = importlib.metadata.distribution("amdsmi").locate_file("amdsmi/amdsmi_wrapper.py").read_text()
    names = sorted(set(re.findall(r"_libraries\['libamd_smi.so'\]\.(\w+)", wrapper)))
    path = folder / "others.c"
    path.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 2; }}\n" for name in names))
    return path


class Driver:
    def __init__(self, folder):
        self.folder = Path(folder)

    def set_cards(self, cards):
        self.set(LIBRARY, count=len(cards))
        for at, card in enumerate(cards):
            self.set(at, **card._replace(pid=card.pid or 0)._asdict(), held_mib=HELD_MIB)

    def set(self, card, **values):
        """A figure, or a C function's error code."""
        write_tree(self.folder / str(card), values)

    def calls(self, function):
        return (self.folder / "calls").read_text().split().count(function)
