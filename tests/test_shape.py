"""The shape of the code itself."""

import ast
import graphlib

from tests.conftest import ROOT


def test_no_modules_import_each_other():
    """Imports inside functions and for type checking count too."""
    files = [path.relative_to(ROOT) for package in ("runtime", "schedulers") for path in (ROOT / package).rglob("*.py")]
    paths = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in files}
    imports = {}
    for module, path in paths.items():
        named = set()
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                named |= {own if (own := f"{node.module}.{each.name}") in paths else node.module for each in node.names}
        imports[module] = named & paths.keys()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(paths)
