"""import-linter holds the packages to their layers. This holds the modules inside them."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("ci_gpu", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "ci_gpu.cli.main" in imports["ci_gpu.__main__"]
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail("each is imported by the next: " + ", ".join(error.args[1]))
