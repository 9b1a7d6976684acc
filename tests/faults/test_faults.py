import contextlib
import random

import pytest

from tests.faults.cases import CASES
from tests.faults.scene import Scene
from tests.support.nvidia import Nvidia
from tests.support.program import Program
from tests.support.receiver import Receiver


def pytest_generate_tests(metafunc):
    if "play" in metafunc.fixturenames:
        is_long, rng = metafunc.config.option.long, random.Random(metafunc.config.option.seed)
        chosen = [
            pytest.param(case.play, mode, id=f"{case.name}, {mode}")
            for case in CASES
            if is_long or case.quick
            for mode in (case.modes if is_long else [rng.choice(case.modes)])
        ]
        metafunc.parametrize(("play", "mode"), chosen)


@pytest.fixture
def timeout_s(request):
    """The promise is 2.5 s. The quick part shares its machine, and only rules out waiting on the fault."""
    return 2.5 if request.config.option.long else 6


def test_all_five_promises_hold(program, nvidia, receiver, play, mode, timeout_s, request):
    scene = Scene(
        program, nvidia, receiver, mode, random.Random(f"{request.config.option.seed}{request.node.name}")
    )
    steps = iter(play(scene) or ())
    next(steps, None)
    scene.end(timeout_s)
    next(steps, None)
    scene.check_promises(is_thorough=request.config.option.long or not scene.intact)


def test_many_jobs_at_once(tmp_path, request):
    with contextlib.ExitStack() as stack:
        scenes = []
        for number in range(20 if request.config.option.long else 3):
            program, nvidia = Program(tmp_path / str(number)), Nvidia(tmp_path / str(number) / "nvidia")
            stack.callback(program.close)
            nvidia.install(program.env)
            program.env["TMPDIR"] = str(tmp_path)  # as on one host
            scenes.append(Scene(program, nvidia, stack.enter_context(Receiver()), "watch", random.Random()))
            scenes[-1].begin()
        for scene in scenes:
            scene.program.wait_for_samples(5)
        for scene in scenes:
            scene.end(timeout_s=6)
        for scene in scenes:
            scene.check_promises(is_thorough=request.config.option.long)
