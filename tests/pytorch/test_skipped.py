"""A job whose GPU tests skip themselves is called that, even if it opens the device or runs other tests."""

import pytest

from tests.pytest_plugin.suite import PYTEST, write_tests

PROBING = """
    import os, pytest, torch
    from tests.pytorch.job import be_seen, take

    IS_TOO_SMALL = torch.cuda.mem_get_info()[0] < int(os.environ["NEEDS_GIB"]) << 30
    be_seen()  # else the context might be the first test's doing

    def test_on_the_cpu():
        be_seen()

    @pytest.mark.skipif(IS_TOO_SMALL, reason="needs a larger device")
    def test_on_the_gpu():
        take(1e-6)

    @pytest.mark.skip
    def test_never():
        pass
"""
ON_THE_GPU = """
    from tests.pytorch.job import take

    def test_it():
        take(2)
"""
SKIP = "import pytest\npytest.importorskip('no_such_kernels')\n"


def record(program, name, **variables):
    program.run("run", "--tests", "--", *PYTEST, "-q", CI_GPU_DIR=program.folder / name, **variables)
    return program.folder / name


def messages(program, recording):
    findings = program.report(recording)["findings"]
    return [each["message"] for each in findings if each["code"] == "gpu_tests_skipped"]


def test_a_bare_context_is_no_use_and_the_smallest_tensor_is(program, stand_in):
    stand_in.add_gpu(utilization=0)
    program.env["CI_GPU_INTERVAL"] = "0.2"
    write_tests(program, PROBING)
    assert messages(program, record(program, "healthy", NEEDS_GIB="1")) == []
    skipping = record(program, "skipping", NEEDS_GIB="999")
    [message] = messages(program, skipping)
    assert "skipped 2 tests and only opened GPU 0" in message
    added = program.run("baseline", "add", program.folder / "baseline.json", skipping)
    assert "left out: the run skipped its GPU tests" in added.stdout + added.stderr


@pytest.mark.parametrize("skipping_file", ["flash/test_flash.py", "flash/conftest.py"])
def test_a_file_or_a_folder_that_skips_itself_stops_the_gate(program, stand_in, skipping_file):
    stand_in.add_gpu()
    (program.cwd / "flash").mkdir()
    for name in ("test_a.py", "test_b.py", "flash/test_flash.py"):
        write_tests(program, ON_THE_GPU, name)
    baseline = program.folder / "baseline.json"
    program.run("baseline", "add", baseline, record(program, "main"))
    write_tests(program, SKIP, skipping_file)
    done = program.run("compare", baseline, record(program, "pull"), "--max-memory-growth", "10%", status=3)
    assert "1 test that uses the GPU on main was skipped" in done.stderr
