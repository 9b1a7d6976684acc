"""Looks at the sidecar of a job whose recording is wherever the integration put it."""

from pathlib import Path

from tests.support.program import command_line


def follow(program, env):
    """Points the program at that job's recording, and waits for a sample."""
    program.recording = Path(env["CI_GPU_DIR"])
    program.env["CI_GPU_DIR"] = env["CI_GPU_DIR"]
    program.wait_for_samples()


def sidecars(program):
    return [process for process in program.processes() if "ci_gpu.sidecar.detached" in command_line(process)]


def exposed(program):
    """All that other processes and later readers can see of the sidecar and its probes."""
    processes = [*sidecars(program), *program.probes()]
    assert len(processes) >= 2
    files = [path.read_text() for path in program.recording.iterdir() if path.is_file()]
    return repr([files, [(process.environ(), command_line(process)) for process in processes]])
