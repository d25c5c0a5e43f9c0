"""The shape of the source tree: which package may import which, and how much one folder holds."""

import ast
import graphlib
from collections import Counter

import pytest
from support.programs import ROOT, python

PACKAGE = "lightning_tp_ckpt"
LAYERS = (
    "_base",
    "_sharding",
    "_deferred",
    "_storage",
    "_formats",
    "_comm",
    "_parallel",
    "_training",
    "_checkpoint",
    "_integrations",
    "_trainer",
    "_fabric",
    "_cli",
)
MOST_FILES = 15


def imports_under(folder):
    """By module, all the modules that it imports, also inside functions and for type checking."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / folder).rglob("*.py")
    }
    found = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                found[module].update(name if name in paths else node.module for name in names)
    return found


@pytest.fixture(scope="module")
def imports():
    return imports_under(PACKAGE)


def layer_of(module):
    return [*module.split("."), None][1]


def test_each_package_imports_only_from_those_before_it(imports):
    assert {path.parent.name for path in (ROOT / PACKAGE).glob("*/__init__.py")} == set(LAYERS)
    upwards = [
        (module, imported)
        for module, names in imports.items()
        for imported in names & imports.keys()
        if layer_of(module) in LAYERS and layer_of(imported) in LAYERS[LAYERS.index(layer_of(module)) + 1 :]
    ]
    assert upwards == []


def test_there_is_no_import_circle(imports):
    graph = {module: names & imports.keys() for module, names in imports.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_only_the_integrations_import_transformers_and_peft(imports):
    users = {
        layer_of(module)
        for module, names in imports.items()
        if any(name.partition(".")[0] in ("transformers", "peft") for name in names)
    }
    assert users == {"_integrations"}


def test_importing_the_package_loads_no_models_of_its_optional_libraries():
    """torchmetrics imports some of transformers by itself, and its older releases import the models too."""
    program = (
        f"import sys, torchmetrics; before = set(sys.modules); import {PACKAGE}; print(*set(sys.modules) - before)"
    )
    loaded = python("-c", program).split()
    assert PACKAGE in loaded and not {"peft", "transformers.modeling_utils"}.intersection(loaded)


def test_no_name_stands_for_two_classes():
    trees = (ast.parse(path.read_text()) for path in (ROOT / PACKAGE).rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_no_test_imports_another():
    imported = set().union(*imports_under("tests").values())
    assert [name for name in imported if name.rpartition(".")[2].startswith("test_")] == []


def test_no_folder_has_too_many_files():
    files = [path for top in (PACKAGE, "tests", "benchmarks", "docs") for path in (ROOT / top).rglob("*.*")]
    counts = Counter(path.parent for path in files if path.is_file() and path.suffix != ".pyc")
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}
