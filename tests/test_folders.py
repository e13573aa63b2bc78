"""The order of the folders inside data/ and training/."""

import ast
from pathlib import Path

import pytest

LIBRARY = Path(__file__).parents[1] / "nnx_fp8"


def imported(files, package):
    """The members of `package` that these files import, or import from."""
    names = {
        f"{node.module}.{alias.name}"
        for file in files
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    return {name.split(".")[2] for name in names if name.startswith(f"nnx_fp8.{package}.")}


@pytest.mark.parametrize(
    ("folder", "needs"),
    [(".", set()), ("text", {"text"}), ("chat", {"text", "chat"}), ("images", {"images"})],
)
def test_no_kind_of_data_imports_another_but_that_chats_build_on_text(folder, needs):
    found = imported((LIBRARY / "data" / folder).glob("*.py"), "data")
    assert found & {"text", "chat", "images"} == needs


def test_checkpoints_know_nothing_of_the_loop():
    assert imported(LIBRARY.glob("training/checkpoint/*.py"), "training") == {"checkpoint"}
