"""A recipe of the user's own: each field of a `Cast` is followed or refused, and it is stored."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from flax import nnx
from fp8_helpers import linear, products
from oracle import E2M1, E4M3, assert_same, normal
from toy_training import arrays_of, assert_same_bits, dataset, fit

import nnx_fp8 as fp8
from nnx_fp8.models import GPT, GPTConfig, load_run
from nnx_fp8.recipes import recipe_from_json, recipe_to_json
from nnx_fp8.training import save

X, W, DY = normal(0, 24, 72), normal(1, 72, 128), normal(2, 24, 128)


def from_the_manual():
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text("utf-8")
    namespace = {"fp8": fp8}
    exec(re.search(r"^class Block64.*?\n\n\n", page, re.M | re.S)[0], namespace)
    return namespace["Block64"]()


def recipe_of(cast, **by_role):
    class Own(fp8.Recipe):
        def cast(self, role):
            return by_role.get(role, cast)

    return Own()


def in_blocks(a, width, dtype=E4M3, **options):
    """The oracle, with a scale for each run of `width` in a row."""
    runs = [np.split(row, range(width, len(row), width)) for row in np.asarray(a)]
    return np.array(
        [np.concatenate([oracle.round_trip(r, dtype, **options) for r in row]) for row in runs]
    )


def assert_between_neighbours(rounded, exact, amaxes):
    """Each value is one of the two E4M3 values around it, and is the upper as often as is due."""
    grid = np.unique(np.arange(256, dtype=np.uint8).view(E4M3).astype(float))[:-1]
    rounded, exact = (np.asarray(a, float) * 448 / amaxes for a in (rounded, exact))
    above = np.searchsorted(grid, exact).clip(1, len(grid) - 1)
    low, high = grid[above - 1], grid[above]
    went_up = np.isclose(rounded, high, rtol=1e-5)
    assert (went_up | np.isclose(rounded, low, rtol=1e-5)).all()
    chance = (exact - low) / (high - low)
    for part in (chance < 0.5, chance >= 0.5):  # To the nearest, these would be 0 and 1.
        assert went_up[part].mean() == pytest.approx(chance[part].mean(), abs=0.04)


def test_the_manuals_recipe_matches_the_oracle():
    recipe = from_the_manual()
    y, dx, dw = products(linear(W, recipe), X, DY)
    assert_same(y, in_blocks(X, 64) @ in_blocks(W.T, 64).T)
    # With the same seed and gradient, identity matrices show how that gradient was rounded.
    eye = np.eye(128, dtype=np.float32)
    _, by_rows, by_columns = products(linear(eye, recipe), eye[:24], DY)
    runs = np.abs(DY).reshape(24, 2, 64).max(-1).repeat(64, -1)
    assert_between_neighbours(by_rows, DY, runs)
    assert_between_neighbours(by_columns[:24], DY, np.abs(DY).max(0, keepdims=True))
    assert_same(dx, np.asarray(by_rows) @ in_blocks(W, 64).T)
    assert_same(dw, in_blocks(X.T, 64) @ np.asarray(by_columns[:24]))


@pytest.mark.slow
def test_the_manuals_recipe_trains_and_resumes_bit_for_bit(tmp_path):
    def run(out, **options):
        model = linear(W[:, :72] / 8, from_the_manual())
        data = dataset(lambda index: {"x": X, "y": np.roll(X, 1, axis=1)})
        result = fit(model, tmp_path / out, data=data, steps=8, chain=optax.sgd(4.0), **options)
        return arrays_of(model), [line["loss"] for line in result.history]

    whole, losses = run("whole")
    assert losses[-1] < losses[0] / 4
    run("parts", stop_at=3)
    assert_same_bits(run("parts")[0], whole)


@pytest.mark.parametrize(("target", "one_pass"), [("cpu", False), ("h100", True)])
def test_a_tensor_with_a_history_is_rounded_at_random_but_not_in_evaluation(target, one_pass):
    cast = fp8.Cast("e4m3", history_len=2)
    layer = linear(np.eye(128), recipe_of(cast, input=cast._replace(stochastic=True)))
    with fp8.hardware.target(target):
        products(layer, DY, DY)
        y, *_ = products(layer, DY, DY, one_pass=one_pass)
    assert_between_neighbours(y, DY, np.abs(DY).max() * (1 + one_pass))
    layer.eval()
    assert_same(layer(DY), in_blocks(DY, 128))


@pytest.mark.parametrize(("block", "target"), [((-1, -1), "h100"), ((1, 32), "cpu")])
def test_a_hadamard_transform_works_in_any_format(block, target):
    def rounded(a):
        """Of a matrix whose rows are summed over."""
        a = oracle.rotated(a)
        return oracle.round_trip(a, E4M3) if block[1] < 0 else in_blocks(a.T, block[1]).T

    layer = linear(W, recipe_of(fp8.Cast("e4m3", block, hadamard=True)))
    with fp8.hardware.target(target):
        results = products(layer, X, DY)
    pairs = (X.T, W), (DY.T, W.T), (X, DY)
    # The oracle rotates in float64, which rounds a rare small value the other way.
    assert_same(results, [rounded(a).T @ rounded(b) for a, b in pairs], db=80)
    tangent = jax.jit(lambda x: jax.jvp(layer, (x,), (x,))[1])(X)
    assert_same(tangent, oracle.rotated(X.T).T @ rounded(W))


@pytest.mark.rare_formats
def test_four_bit_values_with_power_of_two_scales_and_a_margin():
    mxfp4 = recipe_of(fp8.Cast("e2m1", (1, 16), "e8m0", "up"))
    assert_same(fp8.quantize(X, mxfp4).dequantize(), in_blocks(X, 16, E2M1, power_of_two=True))
    assert not fp8.hardware.lookup("b200").runs_natively(mxfp4)
    roomy = recipe_of(fp8.Cast("e4m3", rounding="up", margin=3))
    assert fp8.quantize(jnp.float32([448]), roomy).scale == 8


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
@pytest.mark.parametrize("block", [(-1, -1), (1, 128)])
def test_the_cast_kernel_leaves_to_xla_what_it_does_not_read(block):
    from nnx_fp8.backends.hopper.casts import scaling_of

    assert scaling_of(fp8.Cast("e4m3", block))
    for field in ({"stochastic": True}, {"hadamard": True}, {"rounding": "up"}, {"format": "e2m1"}):
        assert scaling_of(fp8.Cast("e4m3", block)._replace(**field)) is None


@pytest.mark.parametrize(
    ("cast", "reason"),
    [
        (fp8.Cast("e4m3", (1, 16), "e4m3"), "e4m3 scales are NVFP4's"),
        (fp8.Cast("e2m1", (1, 16), "e4m3", "up"), "e4m3 scales are NVFP4's"),
        (fp8.Cast("e4m3", (1, 32), "e8m0"), "needs rounding="),
        (fp8.Cast("e4m3", (1, -1), "e8m0", "up"), "need blocks"),
        (fp8.Cast("e2m1"), "need blocks"),
        (fp8.Cast("e4m3", (4, -1)), "block must be"),
        (fp8.Cast("e4m3", 64), "block must be"),
        (fp8.Cast("e4m3", [1, 64]), "block must be"),
        (fp8.Cast("e4m3", (1, 64), history_len=4), "a history needs one scale"),
        (fp8.Cast("e4m3", margin=-1), "margin must be"),
        (fp8.Cast("e4m3", hadamard=True), "rotate them alike"),
        (fp8.Cast("e4m3", (1, 64), outer_by_row=True), "set by eval"),
        (fp8.Cast("int8"), "format must be one of"),
        (None, "must return an fp8.Cast"),
    ],
)
def test_a_cast_that_cannot_be_followed_is_refused(cast, reason):
    with pytest.raises(fp8.UserError, match=f"The recipe Own cannot be used: .*{reason}"):
        linear(W, recipe_of(fp8.Cast("e4m3"), grad=cast))


def test_a_setting_that_is_no_field_is_refused():
    """Two such recipes would be equal, so the second would get the first one's casts."""

    class Sized(fp8.Recipe):
        def __init__(self, size):
            self.size = size

    with pytest.raises(fp8.UserError, match="size must be a field of a frozen dataclass"):
        linear(W, Sized(32))


def test_it_comes_back_from_json_as_itself_and_not_as_a_namesake():
    def define(rounding):
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class Tiles(fp8.BlockScaling):
            tile: tuple = (8, 8)

            def cast(self, role):
                return fp8.Cast("e4m3", self.tile, rounding=rounding)

        return Tiles

    recipe, namesake = define("exact")(tile=(4, 16)), define("up")
    stored = json.loads(json.dumps(recipe_to_json(recipe)))
    assert recipe_from_json(stored) == recipe != namesake(tile=(4, 16))
    assert recipe_from_json({k: v for k, v in stored.items() if k != "table"}).name == "Tiles"
    stored["table"][0][0]["margin"] = 1
    with pytest.raises(fp8.UserError, match="'Tiles', but the class of that name now has other"):
        recipe_from_json(stored)


@pytest.mark.slow
def test_a_run_opens_in_its_recipe_or_says_to_import_that(tmp_path):
    config = GPTConfig(layers=1, width=16, heads=2, context=4, vocab_size=8)
    gpt = GPT(config, from_the_manual(), rngs=nnx.Rngs(0))
    save(tmp_path / "known", gpt)
    assert load_run(tmp_path / "known").recipe.table() == gpt.recipe.table()

    card = json.dumps(gpt.checkpoint_metadata()).replace("Block64", "os.Absent")
    save(tmp_path / "unknown", gpt, metadata=json.loads(card))
    with pytest.raises(fp8.UserError, match=r"'os.Absent', but no class .* recipe=None"):
        load_run(tmp_path / "unknown")
    plain = load_run(tmp_path / "unknown", recipe=None)
    fp8.convert(gpt, None)
    ids = np.arange(4)[None]
    np.testing.assert_array_equal(*(nnx.jit(GPT.__call__)(model, ids) for model in (plain, gpt)))
