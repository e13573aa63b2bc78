"""The public names, the weight of an import, and the order of the library's files."""

import ast
import collections
import functools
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
        BlockScaling Cast CurrentScaling DelayedScaling Fp8DotGeneral Fp8Einsum Fp8GroupedLinear
        Fp8Linear Fp8Meta Fp8NormMLP Fp8Warning MXFP8Scaling NVFP4Scaling Quantized Recipe
        RowwiseScaling SAVE_FP8 UserError add_lora calibrate compress convert diagnose
        fast_dot_general freeze grad hardware is_warm merge_lora optim plots quantize
        record reset track value_and_grad verify""",
    "nnx_fp8.data": """
        ChatData chat_batches chat_eval_batches load_chats
        ImageData ImageSource TextData Tokenizer image_batches image_eval_batches load_images
        load_text load_tokenizer prepare_image text_batches text_eval_batches""",
    "nnx_fp8.models": """
        GPT GPTConfig GPT_PRESETS VIT_PRESETS ViT ViTConfig export generate load_run open_source
        stream_text""",
    "nnx_fp8.training": "TrainConfig read_metadata read_metrics restore save train",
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
        assert re.search(rf"^::: .*\b{name}\b", manual, re.M), name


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


@functools.cache
def imports():
    """Each file as a path such as ("data", "text", "corpus"), with our files that it imports."""
    files = {
        file.relative_to(ROOT / "nnx_fp8" if top == "nnx_fp8" else ROOT).with_suffix("").parts: file
        for top in ("nnx_fp8", "models", "scripts")
        for file in (ROOT / top).rglob("*.py")
    }
    graph = {path: set() for path in files}
    for path, file in files.items():
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                package, *module = node.module.split(".")
                for name in (alias.name for alias in node.names if package == "nnx_fp8"):
                    places = (name,), (name, "__init__"), (), ("__init__",)
                    graph[path].add(next(p for end in places if (p := (*module, *end)) in files))
    assert ("layers", "site") in graph["layers", "linear"]
    return graph


def crossings():
    """Each import, as the folder that holds both files, and the two of its entries that do."""
    for path, targets in imports().items():
        for target in targets - {path}:
            depth = next(i for i, (a, b) in enumerate(zip(path, target, strict=False)) if a != b)
            yield path[:depth], path[depth], target[depth], f"{'/'.join(path)} imports {target}"


def test_no_folder_has_a_circle_among_its_files_and_sub_folders():
    graph = collections.defaultdict(set)
    for folder, source, target, _ in crossings():
        graph[*folder, source].add((*folder, target))
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a circle, and names it.


def architecture():
    """For the top and for each folder of the page's map, its entries in the order given there."""
    text = (
        (ROOT / "docs/architecture.md").read_text("utf-8").partition("```text")[2].split("```")[0]
    )
    order = {(): []}
    for entries, description in re.findall(r"^ *((?:\w+(?:\.py|/),? )+) +(.*)", text, re.M):
        order[()] += re.findall(r"(\w+)(?:\.py|/)", entries)
        for inner in re.findall(r"(?:\w+/)+", description):
            *parents, name = order[()][-1], *inner.strip("/").split("/")
            order.setdefault(tuple(parents), []).append(name)
    return order


def test_the_architecture_page_lists_every_folder_in_import_order():
    order = architecture()
    listed = {(*folder, name) for folder, names in order.items() for name in names}
    present = {path[:-1] or path for path in imports()} - {("__init__",)}
    assert listed == present
    for folder, source, target, problem in crossings():
        names = order.get(folder, [])
        if source in names and target in names:
            assert names.index(target) < names.index(source), problem
