"""What of packing is copied into the job's Python."""

import ast
import sys
from pathlib import Path

from ci_gpu.pytest_plugin.inject import MODULE, plugin_environment


def test_it_imports_only_the_standard_library_and_what_runs_it(tmp_path):
    variables = plugin_environment(str(tmp_path), {}, control=str(tmp_path))
    sources = Path(variables["PYTHONPATH"], MODULE, "packing").rglob("*.py")
    trees = [ast.parse(source.read_text(), feature_version=(3, 8)) for source in sources]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages == {"pytest", "_pytest", "pluggy", "xdist", "execnet"}
