"""Suites from a grammar have the same results with and without packing. `--seed` chooses them."""

from contextlib import closing

from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.packing import grammar
from tests.packing.suite import events, packed_results, plain_results, write
from tests.support.program import Program

COVERAGE = ("-p", "pytest_cov.plugin", "--cov=product", "--cov-report=json")


def differences(plain, packed):
    names = plain.outcomes.keys() | packed.outcomes.keys()
    pairs = {name: (plain.outcomes.get(name), packed.outcomes.get(name)) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def test_outcomes_status_junit_counts_and_coverage_are_the_same(request, tmp_path_factory, nvidia, gpu):
    is_long = request.config.getoption("long")
    refusals = []

    @seed(request.config.getoption("seed"))
    @settings(
        max_examples=60 if is_long else 3,
        phases=[Phase.generate, Phase.shrink] if is_long else [Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(grammar.suites())
    def check(suite):
        if suite.has_one_kind_of_test:  # Hypothesis always begins with such a suite
            return
        with closing(Program(tmp_path_factory.mktemp("suite"))) as program:
            nvidia.install(program.env)
            sources, product = suite.sources()
            for name, source in sources.items():
                write(program, source, name)
            (program.cwd / "product.py").write_text(product)
            (program.cwd / "conftest.py").write_text(grammar.CONFTEST)
            arguments = ("-n3", f"--dist={suite.dist}", *COVERAGE)
            plain = plain_results(program, *arguments)
            assert plain.status in (0, 1)
            packed = packed_results(program, *arguments)
            assert packed == plain, f"in {program.cwd}, plain and packed: {differences(plain, packed)}"
            refusals.extend(events(program, "refused"))

    check()
    assert refusals, "no suite has had a second attempt"
