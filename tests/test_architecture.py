"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import pathlib

import grimp
import networkx

import shardwise
from shardwise import DTensor

SOURCE = pathlib.Path(shardwise.__file__).parent
INSIDES = {"_local", "_spec", "_layout", "_relayout", "_cell", "_mirror", "_memo", "_grad_wrapper", "_attributes"}
RULES_INTERFACE = SOURCE / "rules" / "tools" / "stages.py"  # rules lie below `tensor/`, and cannot import `inner`


def test_the_only_circle_of_imports_is_around_dtensor():
    graph = grimp.build_graph("shardwise", cache_dir=None)  # with the imports in functions and under TYPE_CHECKING
    edges = [(module, other) for module in graph.modules for other in graph.find_modules_directly_imported_by(module)]
    (circle,) = (part for part in networkx.strongly_connected_components(networkx.DiGraph(edges)) if len(part) > 1)
    assert DTensor.__module__ in circle and len(circle) <= 6


def test_other_folders_touch_no_private_attribute_of_a_dtensor():
    assert all(hasattr(DTensor, name) or name in DTensor.__annotations__ for name in INSIDES)
    touched = [
        f"{path.relative_to(SOURCE)}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if not path.is_relative_to(SOURCE / "tensor") and path != RULES_INTERFACE
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in INSIDES and ast.unparse(node.value) != "self"
    ]
    assert touched == []


def test_every_method_that_dtensor_declares_has_its_code():
    assert [name for name in DTensor.__annotations__ if name not in vars(DTensor)] == ["_spec"]
