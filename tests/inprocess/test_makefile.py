"""What a makefile is read to do with a failure is what make does."""

import os
import subprocess

import pytest

from ci_gpu.inprocess.makefile import goes_past, read_makefiles
from tests.support.program import need_program

# It notes the command line of make's child, and make's flags. Only with the argument "a" does it fail.
PROBE = """#!/bin/sh
[ "$1" = a ] || exit 0
child=$$
grep -q make /proc/$PPID/comm || child=$PPID
cat /proc/$child/cmdline > argv
printf %s "$MAKEFLAGS" > flags
exit 1
"""
GOES_PAST = [
    ("all:\n\t-./probe a", ""),
    ("all:\n\t@- ./probe \\\n\t  'a'", ""),
    ("all: ; -./probe a", ""),
    ("P = ./probe\nall:\n\t-$(P) a\n\t$(P) b", ""),
    ("a:\n\t-cd . && X=1 ./probe $@ > out", ""),
    ("SHELL = bash\nall:\n\t-cd . && X=1 ./probe a", ""),
    ("HAS_GPU := $(shell ./probe a)\nall:\n\t./probe b", ""),
    ("HAS_GPU != ./probe a\nall:\n\t./probe b", ""),
    ("MAYBE := -\nall:\n\t$(Q)${MAYBE}./probe a", ""),
    ("P = @-./probe\nall:\n\t$(P) a", ""),
    ("all:\n\t$(MAYBE) ./probe a", "MAYBE=-"),
    ("include *.mk", ""),
    ("all:\n\t./probe a", "-f ignores.mk"),
    (".IGNORE:\nall:\n\t./probe a", ""),
    ("all:\n\t./probe a", "--ignore-errors"),
]
FAILS_WITH_IT = [
    ("all:\n\t./probe a", ""),
    ("all:\n\t./probe a", "-k --no-print-directory"),
    ("all:\n\t-./probe b\n\t./probe a", ""),
    ("P = ./probe\nall:\n\t-$(RM) $(OLD)\n\t$(P) a", ""),
    ("P = ./probe a\nall:\n\t-rm nothing\n\t$(P)", ""),
    ("Q = @\nFLAGS = -v\nall:\n\t$(Q)./probe a $(FLAGS)", ""),
    ("NOW := $(shell date)\nall:\n\t./probe a > out; exit $$?", ""),
]


@pytest.mark.parametrize(("makefile", "options"), GOES_PAST + FAILS_WITH_IT)
def test_whether_make_goes_past_a_failure(tmp_path, makefile, options):
    (tmp_path / "probe").write_text(PROBE)
    (tmp_path / "probe").chmod(0o755)
    (tmp_path / "Makefile").write_text(f"{makefile}\n")
    (tmp_path / "ignores.mk").write_text("all:\n\t-./probe a\n")
    make = [need_program("make"), *options.split()]
    done = subprocess.run(make, cwd=tmp_path, env={"PATH": os.defpath}, capture_output=True)
    assert (done.returncode == 0) == ((makefile, options) in GOES_PAST), done.stderr
    argv = (tmp_path / "argv").read_text().split("\0")[:-1]
    flags = (tmp_path / "flags").read_text()
    assert goes_past(read_makefiles(str(tmp_path), make), flags, argv) == (done.returncode == 0)
