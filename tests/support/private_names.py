"""Lists the names of a library that `_compat` uses, so that a failure says which one has gone."""

import ast
import re

from helpers import ROOT


def dotted_names(library):
    """Returns names such as torch._C._is_tracing, from the source of the library's file."""
    tree = ast.parse((ROOT / f"dtype_bridge/_compat/{library}.py").read_text())
    names = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return sorted(name for name in names if re.fullmatch(rf"{library}(\.\w+)+", name))
