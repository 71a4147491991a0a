"""Rules of the layout that the layers in pyproject.toml cannot state."""

import ast
import graphlib
import re
from pathlib import Path

import grimp

import sapwood

SOURCE = Path(sapwood.__file__).parent


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph("sapwood", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def probes_of_policies(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "isinstance"):
            subject, question = (ast.unparse(argument) for argument in node.args[:2])
            if re.search(r"(policy|student|teacher)$", subject) or re.search(r"Policy\b", question):
                yield ast.unparse(node)


def test_nothing_outside_its_package_probes_a_policy():
    assert list(probes_of_policies(ast.parse("hasattr(self._policy, 'x') or isinstance(x, LanguagePolicy)")))
    found = [
        f"{path.name}: {probe}"
        for path in SOURCE.rglob("*.py")
        if path.parent.name != "policies"
        for probe in probes_of_policies(ast.parse(path.read_bytes()))
    ]
    assert not found
