"""The docstrings' examples are run, and every public name has one beside its arguments."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnx_fp8 as fp8

ROOT = Path(__file__).parents[1]
FILES = [
    file for top in ("nnx_fp8", "models", "scripts") for file in sorted((ROOT / top).rglob("*.py"))
]
# The API page tells the reader that every example assumes these imports.
IMPORTS = {"jax": jax, "jnp": jnp, "np": np, "nnx": nnx, "fp8": fp8}


def module_name(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(["nnx_fp8", *(part for part in parts if part not in ("nnx_fp8", "__init__"))])


def public_names():
    packages = ("", ".optim", ".models", ".data", ".training")
    modules = [importlib.import_module(f"nnx_fp8{package}") for package in packages]
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    for name in ("describe", "target", "use_kernels"):
        found[f"nnx_fp8.hardware.{name}"] = getattr(fp8.hardware, name)
    for name, function in inspect.getmembers(fp8.plots, inspect.isfunction):
        if function.__module__ == fp8.plots.__name__ and not name.startswith("_"):
            found[f"nnx_fp8.plots.{name}"] = function
    ours = {k: x for k, x in found.items() if getattr(x, "__module__", "").startswith("nnx_fp8")}
    return {k: x for k, x in ours.items() if callable(x)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [module_name(file) for file in FILES if ">>>" in file.read_text("utf-8")]
)
def test_examples_run(name, tmp_path, monkeypatch):
    if name.endswith(".hardware") and jax.__version_info__ < (0, 11, 2):
        pytest.skip("Its example turns on the Hopper kernels.")
    monkeypatch.chdir(tmp_path)
    # An example does not get its module's own names, since a reader would not have them.
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = doctest.testmod(importlib.import_module(name), globs=IMPORTS, optionflags=flags)
    assert results.attempted and not results.failed


@pytest.mark.parametrize(("name", "public"), public_names().items(), ids=list(public_names()))
def test_a_public_name_shows_an_example_and_explains_each_argument(name, public):
    assert ">>>" in (public.__doc__ or "")
    if inspect.isfunction(public):
        explained = re.findall(r"^ +\**(\w+):", inspect.getdoc(public), re.M)
        assert set(inspect.signature(public).parameters) <= set(explained)


def test_every_module_says_what_it_is_for():
    assert [file for file in FILES if not file.read_text("utf-8").startswith('"""')] == []
