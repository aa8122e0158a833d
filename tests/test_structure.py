"""The rules of the source's layout that import-linter cannot state."""

import ast
import graphlib
import inspect
from collections import defaultdict
from pathlib import Path

import pytest

import dtype_bridge as db

PACKAGE = Path(__file__).parents[1] / "dtype_bridge"
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imported_modules(tree):
    """Wherever the import stands: in a function, or under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in TREES else node.module


def test_no_files_import_each_other_in_a_circle():
    imports = {name: set(imported_modules(tree)) & TREES.keys() for name, tree in TREES.items()}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("dtype_bridge.dtypes.errors") < order.index("dtype_bridge.cli.app")


def test_the_tests_mirror_the_package():
    tests = PACKAGE.with_name("tests")
    untested = [
        path
        for path in PACKAGE.rglob("*.py")
        if "def " in path.read_text()
        and not (tests / path.relative_to(PACKAGE)).with_name(f"test_{path.name}").exists()
    ]
    assert untested == []


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    shared = {name for name, modules in homes.items() if len(modules) > 1}
    assert shared == {"DTypeBridgeConfig"}  # Each library has its own, under its usual name.


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name != "_"


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        ):
            yield node.attr


def foreign_private_names(tree, own_names):
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("dtype_bridge"):
            names = [*node.module.split("."), *[alias.name for alias in node.names]]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names = [arg.value for arg in node.args[1:2] if isinstance(arg, ast.Constant)]
        for name in filter(is_private, names):
            if name not in own_names and not name.startswith("_dtype_bridge"):
                yield name


def test_private_names_of_dependencies_are_used_in_compat_alone():
    others = {name: tree for name, tree in TREES.items() if "._compat" not in name}
    own_names = {name for tree in others.values() for name in names_defined_in(tree)}
    own_names |= {"_asdict", "_fields", "_make", "_replace"}  # NamedTuple's, which are public.
    assert "_orig_mod" in foreign_private_names(TREES["dtype_bridge._compat.torch"], own_names)
    uses = [
        (module, name)
        for module, tree in others.items()
        for name in foreign_private_names(tree, own_names)
    ]
    assert uses == []


@pytest.mark.parametrize(
    "name",
    ["matmul", "linear", "gated_linear", "grouped_linear", "conv", "conv_transpose", "attention"],
)
def test_an_operator_shows_its_true_signature(name):
    signature = inspect.signature(getattr(db, name), follow_wrapped=False)
    assert "route" in signature.parameters
    assert "Tensor" in str(signature.return_annotation)
