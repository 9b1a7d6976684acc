"""How many real growths `compare` finds in seeded histories, and how many unchanged runs get an alarm.

    python -m benchmarks.noise [--runs 200]

Each history has 5,000 tests. Exits 1 if under 95% are found, or over 1 run in 100 has a false alarm.
"""

import argparse
import random
import sys

from ci_gpu.baseline.comparing.change import METRICS
from ci_gpu.baseline.comparing.figure_changes import changes_of
from ci_gpu.baseline.figures import Figures
from ci_gpu.model.units import GIB

TESTS = 5000
GROWN = 100
MEMORY_NOISE = 0.01
MEMORY_GROWTH = 1.1
TIME_GROWTH = 1.3
CASES = ((10, 0.03), (3, 0.03), (1, 0.03), (10, 0.2))  # runs in the baseline, and the noise in time


def trial(seed: int, runs: int, time_noise: float, *, grows: bool) -> list[set[int]]:
    """For each metric, the tests that are said to have changed."""
    chance = random.Random(seed)
    usual = [(0.5 * GIB * 120 ** chance.random(), 600 ** chance.random()) for _ in range(TESTS)]

    def one_run(grown: int) -> dict[str, Figures]:
        return {
            str(place): Figures(
                duration_s=max(0, time_s * chance.gauss(1, time_noise))
                * (TIME_GROWTH if place < grown else 1),
                memory_own_bytes=int(
                    size * chance.gauss(1, MEMORY_NOISE) * (MEMORY_GROWTH if place < grown else 1)
                ),
            )
            for place, (size, time_s) in enumerate(usual)
        }

    new = one_run(GROWN * grows)
    changes = list(changes_of("test", new, [one_run(0) for _ in range(runs)], is_whole=True))
    return [{int(change.name) for change in changes if change.real_growth(metric)} for metric in METRICS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200, help="unchanged ones, for each case")
    trials = parser.parse_args().runs
    is_good = True
    for runs, time_noise in CASES:
        alarms = sum(any(trial(seed, runs, time_noise, grows=False)) for seed in range(trials))
        grown = [trial(-seed, runs, time_noise, grows=True) for seed in range(1, 11)]
        memory, time = (
            sum(len(each[at] & set(range(GROWN))) for each in grown) / 10 / GROWN for at in (0, 1)
        )
        print(
            f"{runs:>2} runs, noise of {time_noise:.0%}: found {memory:.1%} in memory, {time:.1%} in time;",
            end="",
        )
        print(f" {alarms} of {trials} unchanged runs had an alarm", flush=True)
        is_good &= (
            alarms * 100 <= trials and memory >= 0.95 and (time >= 0.95 or runs < 3 or time_noise > 0.03)
        )
    return int(not is_good)


if __name__ == "__main__":
    sys.exit(main())
