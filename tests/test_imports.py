"""import-linter holds the packages to their layers. This holds the modules inside them."""

import re
import subprocess
import sys
from collections import Counter
from graphlib import CycleError, TopologicalSorter

import grimp
import pytest

from tests.support.program import ROOT


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("ci_gpu", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "ci_gpu.cli.main" in imports["ci_gpu.__main__"]
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail("each is imported by the next: " + ", ".join(error.args[1]))


def test_no_two_classes_have_the_same_name():
    """The public API is apart: its `Device` is what users call one, and hides the model's."""
    package = ROOT / "ci_gpu"
    files = [file for file in package.rglob("*.py") if file.parent != package / "api"]
    pattern = re.compile(r"^ *class _?(\w+)[(:]", re.MULTILINE)
    uses = Counter(name for file in files for name in pattern.findall(file.read_text()))
    assert uses["Report"] == 1
    assert [name for name, count in uses.items() if count > 1] == []


@pytest.mark.parametrize("module", ["cli.record.mark", "cli.record.test", "sampler.supervisor.launch"])
def test_what_must_start_quickly_loads_no_records(module):
    """Making the records' classes would add a fifth to its start."""
    program = f"import sys, ci_gpu.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert f"ci_gpu.{module}" in loaded
    assert "ci_gpu.model.records" not in loaded
