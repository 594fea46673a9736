"""Rules for the package as a whole, read from its source."""

import ast
from collections import defaultdict
from functools import cache
from pathlib import Path

import aioloader

ROOT = Path(aioloader.__file__).parent


@cache
def modules():
    """The class definitions and imports of each module, wherever in it they stand."""
    found = {}
    for path in ROOT.rglob("*.py"):
        name = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
        nodes = ast.walk(ast.parse(path.read_bytes()))
        found[name] = [node for node in nodes if isinstance(node, ast.ClassDef | ast.Import | ast.ImportFrom)]
    return found


def imported_by(module):
    for node in modules()[module]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in modules() else node.module


def test_no_class_name_is_defined_twice():
    defined_in = defaultdict(list)
    for module, nodes in modules().items():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                defined_in[node.name].append(module)
    assert defined_in["Loader"] == ["aioloader.loader"]
    assert {name: found for name, found in defined_in.items() if len(found) > 1}.keys() == {
        "ResumeLoader"
    }  # one for each of Lightning's two packages


def test_no_two_modules_import_each_other():
    imports = {(module, other) for module in modules() for other in imported_by(module)}
    assert ("aioloader.loader", "aioloader.pipeline") in imports
    assert {(one, other) for one, other in imports if one < other and (other, one) in imports} == set()
