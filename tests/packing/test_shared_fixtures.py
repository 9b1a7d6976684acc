"""Packing of tests that share a module's, a class's or a parameter's fixtures."""

import pytest

from tests.packing.suite import PYTEST, events, pack, pytest_of, write

SIZES = "@pytest.mark.parametrize('n', [pytest.param(n, marks=needs(n)) for n in (1, 5, 20)])"
SETS_UP = f"""
@pytest.fixture(scope="module")
def of_module(): note("set_up", what=__name__)

@pytest.fixture(scope="class")
def of_class(request): note("set_up", what=request.node.nodeid)

{SIZES}
def test_it(n, of_module): pass

{SIZES}
class TestOne:
    def test_it(self, n, of_class): pass
    def test_with_both(self, n, of_class, of_module): pass

class TestTwo(TestOne): pass
"""
MODEL = """
@pytest.fixture(scope="module")
def model():
    free = allocate(30)
    yield
    free()

@needs(32)
def test_small(model): use(1, 0.5)

@needs(61)
def test_large(model): use(30)
"""


def set_ups(program):
    return [(each["pid"], each["what"]) for each in events(program, "set_up")]


@pytest.mark.parametrize("release", [None, "pytest7"])
def test_no_worker_sets_a_module_or_a_class_up_twice(program, gpu, release):
    for name in "abc":
        write(program, SETS_UP, f"test_{name}.py")
    write(program, SETS_UP + "\ndef test_new(of_module): pass", "test_d.py")
    assert "61 passed" in pack(program, "-n2", command=pytest_of(release)).stdout
    assert len({what for _, what in set_ups(program)}) == 12
    assert len(set_ups(program)) == len(set(set_ups(program)))


def test_no_worker_sets_a_parameter_of_a_session_fixture_up_twice(program, gpu):
    source = f"""
        @pytest.fixture(scope="session", params="abc")
        def model(request): note("set_up", what=request.param)

        {SIZES}
        def test_it(model, n): pass
        """
    write(program, source)
    assert "9 passed" in pack(program, "-n2").stdout
    assert {what for _, what in set_ups(program)} == set("abc")
    assert len(set_ups(program)) == len(set(set_ups(program)))


@pytest.mark.parametrize("runner", ["--dist=loadfile", "--dist=load", "two plain processes"])
def test_two_modules_fixtures_never_leave_each_others_tests_no_room(program, gpu, runner):
    write(program, MODEL, "test_a.py")
    write(program, MODEL, "test_b.py")
    if runner.startswith("--dist"):
        pack(program, "-n2", runner)
    else:
        script = '"$@" test_a.py & "$@" test_b.py && wait $!'
        pack(program, command=("sh", "-c", script, "sh", *PYTEST))
    assert len(events(program, "start")) == 4
    assert not events(program, "refused")
