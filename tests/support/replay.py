"""Stand-ins for vendors' tools and sysfs, and a machine rebuilt from `ci-gpu doctor --capture FILE`."""

import json
import shlex
from pathlib import Path

HANG = "exec sleep 600"


class Tool:
    """A program that gives a set answer to each list of arguments, and refuses any other."""

    def __init__(self, folder, name):
        self.path = Path(folder, name)
        self._folder = Path(folder, f".{name}")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._cases = {}
        self._write()

    def answer(self, arguments, stdout="", stderr="", status=0, before=":", every_s=None):
        """`arguments` may hold a `*`. `before` is shell code. With `every_s` it prints for ever."""
        slot = list(self._cases).index(arguments) if arguments in self._cases else len(self._cases)
        out, err = self._folder / f"{slot}.out", self._folder / f"{slot}.err"
        if before != HANG:  # a call that is under way must not find its output gone
            _replace(out, stdout)
            _replace(err, stderr)
        show = f"cat {shlex.quote(str(out))}; cat {shlex.quote(str(err))} >&2"
        body = f"while :; do {show}; sleep {every_s}; done" if every_s else f"{show}; exit {status}"
        self._cases[arguments] = f"{before}; {body}"
        self._write()
        return self

    @property
    def calls(self):
        log = self._folder / "calls"
        return log.read_text().splitlines() if log.exists() else []

    def _write(self):
        cases = [
            f"{'*'.join(map(shlex.quote, key.split('*')))}) {code};;" for key, code in self._cases.items()
        ]
        log = f'echo "$*" >> {shlex.quote(str(self._folder / "calls"))}'
        lines = ["#!/bin/sh", log, 'case "$*" in', *cases, "esac", 'echo "unknown option" >&2', "exit 2", ""]
        _replace(self.path, "\n".join(lines), mode=0o755)


def _replace(path, text, mode=0o644):
    """At once, since a sampler may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")
    draft.write_text(text)
    draft.chmod(mode)
    draft.replace(path)


def write_tree(root, files):
    """A file whose content is None exists and cannot be read, even by root."""
    for name, content in files.items():
        path = Path(root, name)
        if content is None:
            path.unlink(missing_ok=True)
            path.mkdir(parents=True)
        else:
            _replace(path, str(content))


def replay(capture_path, program):
    """Gives the program the captured machine's tools, sysfs and masks."""
    capture = json.loads(Path(capture_path).read_text())
    assert capture["format"] == 1
    program.env |= capture["masks"]
    write_tree(
        program.sysroot, {name: c if isinstance(c, str) else None for name, c in capture["files"].items()}
    )
    tools = {}
    for run in capture["runs"]:
        tool = tools[run["tool"]] = tools.get(run["tool"]) or Tool(program.bin, run["tool"])
        is_dump = run["arguments"][:1] == ["dump"]  # captured for two rounds, and replayed for ever
        arguments = " ".join(run["arguments"])
        if is_dump:
            flag = next(flag for flag in ("-t", "-m", "--metrics") if flag in run["arguments"])
            arguments = f"dump* {flag} *"
        if "problem" in run:
            tool.answer(arguments, before=HANG)
        elif is_dump and not run["status"]:
            tool.answer(arguments, run["stdout"], every_s=0.1)
        else:
            tool.answer(arguments, run["stdout"], run["stderr"], run["status"])
            if run["tool"] == "nvidia-smi" and "utilization.gpu" in arguments:
                loop = f"{arguments} *-lms *"
                if run["status"]:
                    tool.answer(loop, run["stdout"], run["stderr"], run["status"])
                else:
                    tool.answer(loop, run["stdout"], every_s=0.05)
