"""A grammar of pytest suites, as Hypothesis strategies.

Plain xdist is deterministic on each suite: whatever depends on order is within a group that the suite's
`--dist` keeps together, and no test's result depends on which others share its worker.
"""

from textwrap import indent
from typing import NamedTuple

from hypothesis import strategies as st

CONFTEST = """
import pytest
import product

def counting(scope):
    @pytest.fixture(scope=scope, name=f"{scope}_fixture")
    def fixture():
        product.set_up()
        state = {"is_open": True}
        yield state
        state["is_open"] = False
        product.tear_down()
    return fixture

of_function, of_class, of_module, of_session = map(counting, ["function", "class", "module", "session"])

@pytest.fixture(scope="module", params=[1, 2])
def parametrized_fixture(request): return {"is_open": True}

@pytest.fixture(scope="module")
def broken_fixture(): raise RuntimeError("in a set-up")

@pytest.fixture(scope="class")
def skipping_fixture(): pytest.skip("in a set-up")

@pytest.fixture
def leaking_fixture():
    yield {"is_open": True}
    raise RuntimeError("in a teardown")
"""
HEAD = """
import product

def refuse_once():
    '''Under packing a test's first attempt is refused, as soon as another test has run beside it.'''
    test = os.environ["PYTEST_CURRENT_TEST"]
    if "CI_GPU_INBOX" in os.environ and test not in refused and gets_company():
        refused.add(test)
        allocate(100)

refused = set()
earlier = {}
"""
FIXTURES = [f"{kind}_fixture" for kind in ("function", "class", "module", "session", "parametrized")]
BAD_FIXTURES = ["broken_fixture", "skipping_fixture", "leaking_fixture"]
NEEDS = ["@needs(1)", "@needs(1)", "@needs(20)", "@needs(60)", "@needs(78.9)", ""]
MARKS = [
    "@pytest.mark.skip",
    "@pytest.mark.skipif('True')",
    "@pytest.mark.xfail",
    "@pytest.mark.xfail(strict=True)",
    "@pytest.mark.xfail(run=False)",
    "@pytest.mark.parametrize('twice', range(2))",
    "@pytest.mark.ci_gpu(alone=True)",
]
REFUSALS = [
    "refuse_once()",
    "try: refuse_once()\nexcept RuntimeError: pytest.skip('too little memory')",
    "with subtests.test(): refuse_once()",
]
BODIES = [
    "pass",
    "assert 1 == 2",
    "raise KeyError",
    "pytest.skip()",
    "pytest.xfail()",
    "note('NAME'); assert [each['event'] for each in events()].count('NAME') > 2",  # flaky
    "with subtests.test(): pass",
    "with subtests.test(): assert 1 == 2\nwith subtests.test(): pytest.skip()",
]
DEPENDENT_BODIES = ["earlier['GROUP'] = True", "assert 'GROUP' in earlier", "assert 'GROUP' not in earlier"]
DISTS = ["load", "loadscope", "loadfile", "loadgroup", "worksteal"]


class Case(NamedTuple):
    """One test."""

    need: str
    mark: str
    fixtures: list
    refusal: str
    body: str


class Suite(NamedTuple):
    dist: str
    files: list  # each a list of classes, and each of those a list of cases

    @property
    def has_one_kind_of_test(self):
        cases = [case for classes in self.files for cases in classes for case in cases]
        return all(case == cases[0] for case in cases)

    def sources(self):
        """The text of each test file, and of the code that they cover."""
        sources = {}
        functions = ["set_up", "tear_down"]
        for file_number, classes in enumerate(self.files):
            lines = [HEAD]
            for class_number, cases in enumerate(classes):
                group = f"{file_number}_{class_number}"
                lines += [f"@pytest.mark.xdist_group('{group}')", f"class Test{group}:"]
                for number, case in enumerate(cases):
                    functions.append(f"f{group}_{number}")
                    lines.append(indent(_method(case, functions[-1]).replace("GROUP", group), "    "))
            sources[f"test_{file_number}.py"] = "\n".join(lines)
        return sources, "".join(f"def {name}():\n    return 1\n" for name in functions)


def _method(case, name):
    parameters = ["self", "subtests", *case.fixtures]
    if "twice" in case.mark:
        parameters.append("twice")
    checks = [f"assert {fixture}['is_open']" for fixture in case.fixtures]
    # A refusal within a subtest does not end the test, and so comes where nothing has a lasting effect.
    refusal = case.refusal
    if "subtests" in refusal and ("earlier" in case.body or "note" in case.body):
        refusal = REFUSALS[0]
    # A refusal that fails a test stands if the second attempt skips. That difference is meant.
    if refusal and case.body == "pytest.skip()":
        refusal = REFUSALS[1]
    body = "\n".join([*checks, refusal, f"product.{name}()", case.body.replace("NAME", name)])
    return f"{case.need}\n{case.mark}\ndef test_{name}({', '.join(parameters)}):\n{indent(body, '    ')}"


def _sometimes(choices):
    return st.sampled_from([""] * len(choices) + choices)


@st.composite
def suites(draw):
    dist = draw(st.sampled_from(DISTS))
    keeps_groups = dist not in ("load", "worksteal")
    fixtures = st.lists(st.sampled_from(FIXTURES * 3 + BAD_FIXTURES), max_size=3, unique=True)
    bodies = st.sampled_from(BODIES + (DEPENDENT_BODIES * 2 if keeps_groups else []))
    cases = st.builds(Case, st.sampled_from(NEEDS), _sometimes(MARKS), fixtures, _sometimes(REFUSALS), bodies)
    classes = st.lists(st.lists(cases, min_size=3, max_size=5), min_size=2, max_size=3)
    return Suite(dist, draw(st.lists(classes, min_size=2, max_size=3)))
