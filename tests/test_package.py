"""The public names, the weight of an import, and the order of the library's files."""

import ast
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nnx_fp8.scripts.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PUBLIC = {
    "nnx_fp8": """
        BlockScaling CurrentScaling DelayedScaling Fp8DotGeneral Fp8Einsum Fp8GroupedLinear
        Fp8Linear Fp8Meta Fp8NormMLP Fp8Warning MXFP8Scaling NVFP4Scaling Quantized Recipe
        RowwiseScaling SAVE_FP8 UserError add_lora compress convert diagnose fast_dot_general freeze
        grad hardware is_warm merge_lora optim plots quantize record reset track value_and_grad
        verify""",
    "nnx_fp8.data": """
        ImageData ImageSource TextData Tokenizer image_batches image_eval_batches load_images
        load_text load_tokenizer prepare_image text_batches text_eval_batches""",
    "nnx_fp8.models": """
        GPT GPTConfig GPT_PRESETS VIT_PRESETS ViT ViTConfig export generate load_run open_source
        stream_text""",
    "nnx_fp8.training": "TrainConfig read_metadata restore save train",
}


def modules_loaded_by(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    run = subprocess.run(
        [sys.executable, "-c", f"{report}; {code}"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return set(run.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("package", PUBLIC)
def test_public_names_are_pinned_and_documented(package):
    module, manual = importlib.import_module(package), (ROOT / "docs/api.md").read_text("utf-8")
    assert sorted(module.__all__) == sorted(PUBLIC[package].split())
    for name in module.__all__:
        assert getattr(module, name) is not None
        assert re.search(rf"`{name}\b", manual), name


def test_the_library_loads_no_heavy_package():
    loaded = modules_loaded_by("from nnx_fp8 import *")
    assert "jax" in loaded
    assert not loaded & {"grain", "orbax.checkpoint", "matplotlib", "tyro", "tokenizers", "PIL"}


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_does_not_wait_for_jax(command):
    arguments = [*command.split(), "--help"]
    assert "jax" not in modules_loaded_by(
        f"from nnx_fp8.scripts.cli import main; main({arguments})"
    )


def test_no_module_imports_itself_in_a_circle():
    files = [
        file for top in ("nnx_fp8", "models", "scripts") for file in (ROOT / top).rglob("*.py")
    ]
    paths = (file.relative_to(ROOT).with_suffix("").parts for file in files)
    names = [
        ".".join(("nnx_fp8",) * (p[0] != "nnx_fp8") + p).removesuffix(".__init__") for p in paths
    ]
    graph = {name: set() for name in names}
    for name, file in zip(names, files, strict=True):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                inner = f"{node.module}.{alias.name}"
                graph[name] |= {inner if inner in graph else node.module} & graph.keys()
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a circle, and names it.
    assert "nnx_fp8.layers.site" in graph["nnx_fp8.layers.linear"]


def test_the_architecture_page_lists_the_tree_in_import_order():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    listed = [name.removesuffix(".py") for name in re.findall(r"^  (\w+(?:\.py)?)/? ", page, re.M)]
    library = ROOT / "nnx_fp8"
    assert sorted(listed) == sorted(
        p.stem for p in library.iterdir() if re.fullmatch(r"[a-z]\w*(\.py)?", p.name)
    )
    for file in library.rglob("[a-z]*.py"):
        own = file.relative_to(library).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("nnx_fp8"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert listed.index(name) <= listed.index(own), f"{file.name} imports {name}"
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("jax._src"):
                assert file.name in (
                    "max_dtype.py",
                    "hoisting.py",
                    "derivatives.py",
                    "interception.py",
                    "cudnn.py",
                )
