"""The manual's examples, its commands and the notebook are run, and its links are followed."""

import io
import re
import tomllib

import jax
import numpy as np
import pytest
from flax import nnx
from manual import PAGES, ROOT, commands, run_shrunk, write_stand_ins

import nnx_fp8 as fp8

# The commands of these pages are run by the file of the same name in tests/training/.
JOBS = ("pretraining.md", "vision.md", "buckets.md")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "hugging-face.md":
        write_stand_ins(page)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands(page) and page.name not in JOBS],
    ids=lambda p: p.name,
)
def test_commands_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["nnx-fp8"])
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    write_stand_ins(page)
    for command in commands(page):
        run_shrunk(command)
        said = capsys.readouterr().out
        assert command[0] != "train-gpt" or "Finished at step" in said
        assert "--out" not in command or any(
            (tmp_path / command[command.index("--out") + 1]).iterdir()
        )


def test_the_architecture_pages_matmul_is_the_real_one():
    sketch = {}
    exec(examples(ROOT / "docs/architecture.md")[0], sketch)
    layer = fp8.Fp8Linear(48, 40, recipe="current", use_bias=False, rngs=nnx.Rngs(0))
    x, dy = (jax.random.normal(jax.random.key(n), (32, n)) for n in (48, 40))

    y, backward = jax.vjp(sketch["fp8_matmul"], x, layer.kernel[...])
    grads, dx = fp8.grad(lambda layer, x: (layer(x) * dy).sum(), argnums=(0, 1))(layer, x)
    for ours, real in zip((y, *backward(dy)), (layer(x), dx, grads["kernel"][...]), strict=True):
        np.testing.assert_allclose(ours, real, atol=1e-6 * abs(real).max())
    assert abs(y - x @ layer.kernel[...]).max() > 0.01  # Both really round.


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere_and_extras_exist(page):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for extras in re.findall(r'pip install "\.\[(.*?)\]"', text):
        assert set(extras.split(",")) <= project["optional-dependencies"].keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Jupyter's own
def test_the_tour_runs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "docs/tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert {"text/html", "image/png"} <= {kind for o in outputs for kind in o.get("data", {})}
