"""The growth gate on whole models: harmless changes pass it, and real growth fails it by name."""

import json

from tests.pytest_plugin.suite import PYTEST, write_tests
from tests.pytorch.truth import copy_model_suite

DOUBLED = "test_training.py::test_gpt2_on_long_sequences"
FILES = ["test_bert.py", "test_gpt2.py", "test_llama.py", DOUBLED]
NEW_CLASS = """
    import unittest
    import models

    class TestNew(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            cls.vit = models.vit(12)

        def test_new(self):
            models.infer(self.vit, 2)
"""
GROWN = {
    "fixture": 'the kept memory of fixture "test_gpt2.py::gpt2" grew',
    "class": 'the kept memory of fixture "test_bert.py::TestBert::setUpClass" grew',
    "cached": 'the kept memory of test "test_llama.py::test_prefill',
}


def test_harmless_changes_pass_and_growth_fails(program, stand_in):
    stand_in.add_gpu()
    copy_model_suite(program.cwd)
    write_tests(program, NEW_CLASS, "test_new.py")
    baseline = program.folder / "baseline.json"

    def record(name, *args):
        program.run("run", "--dir", program.folder / name, "--tests", "--", *PYTEST, "-q", *args)
        return program.folder / name

    def gate(recording, status):
        return program.run(
            "compare", baseline, recording, "--max-memory-growth", "10%", "--json", status=status
        )

    program.run("baseline", "add", baseline, record("main", *FILES))

    reordered = record("reordered", "test_new.py", "test_llama.py::test_large_batch", DOUBLED, *FILES[1::-1])
    for recording in (reordered, record("workers", "-n", "2", *FILES)):
        answer = json.loads(gate(recording, 0).stdout)
        assert not any(each["memory_change"] for each in (answer["job"], *answer["tests"], *answer["shared"]))

    program.env["DOUBLE_BATCH"] = "1"
    for sharing, words in GROWN.items():
        program.env["GROW_SHARED"] = sharing
        said = gate(record(sharing, *FILES), 1).stderr
        assert words in said
        assert f'the own memory of test "{DOUBLED}" grew' in said
        assert said.count(" grew ") == 2


EVICTING = """
    import functools, os, torch

    def take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")

    @functools.lru_cache(maxsize=1)
    def model(name, mib): return [take(mib // 4) for _ in range(4)]

    def use(*key):
        model(*key)
        take(200)

    def test_large(): use("large", 4000)
    def test_large_again(): use("large", 4000)
    def test_chat(): use("chat", 1200)
    def test_chat_again(): use("chat", 1200)
    def test_twin(): use("twin", 1200)
    def test_twin_again(): use("twin", 1200)

    leaked = []
    def test_plain():
        take(200)
        if os.environ.get("LEAK"): leaked.append(take(500))
"""


def test_a_cache_that_evicts_passes_in_another_order_and_hides_no_leak(program, stand_in):
    stand_in.add_gpu()
    write_tests(program, EVICTING, "test_cache.py")

    def record(name, tests):
        ids = [f"test_cache.py::test_{test}" for test in tests.split()]
        program.run("run", "--dir", program.folder / name, "--tests", "--", *PYTEST, "-q", *ids)
        return program.folder / name

    main = record("main", "large large_again chat chat_again twin twin_again plain")
    order = "plain twin chat_again large_again chat twin_again large"
    program.run("compare", main, record("reordered", order), "--max-memory-growth", "10%")
    program.env["LEAK"] = "1"
    said = program.run("compare", main, record("leak", order), "--max-memory-growth", "10%", status=3).stderr
    assert 'the kept memory of test "test_cache.py::test_plain" rose' in said
