"""What cuDNN is handed, after JAX's own rewriting, and what happens where it cannot serve."""

import re

import attention_oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import Case, lowest_db, positions_of, pretend_gpu

import nnx_fp8 as fp8
from nnx_fp8 import sharding
from nnx_fp8.errors import warn_once
from nnx_fp8.ops.attention import Call, Mask, Window, choose, cudnn

MOST = cudnn.MOST_DOCUMENTS
PACKED = positions_of([3, 1, 1, 20, 12], [16, 18, 1, 1, 1])
FULL = positions_of([2] * MOST, [5] + [1] * (2 * MOST - 5))
TOO_MANY = positions_of([2] * (MOST + 1), [2 * MOST + 2])
CASES = {
    "odd": Case(15),
    "odd and not causal, like a ViT": Case(15, causal=False),
    "window": Case(16, window=5),
    "packed, odd, with grouped keys": Case(37, positions=PACKED),
    "packed, window": Case(38, positions=positions_of([38], [9, 29]), window=5, kv_heads=4),
    "as many documents as fit, and long padding": Case(2 * MOST, positions=FULL),
    "one document too many": Case(2 * MOST + 2, positions=TOO_MANY),
    "positions that skip": Case(8, positions=np.array([[0, 1, 2, 2] * 2, range(8)])),
    "a document that began in another row": Case(
        8, positions=np.array([[5, 6, 0, 1, 2, 3, 4, 5]] * 2)
    ),
}
BFLOAT16_DB = 40  # Its rounding leaves about 50, and one wrong key under 25.


@pytest.mark.parametrize("name", CASES)
def test_it_is_handed_exactly_our_mask(name):
    with pretend_gpu():
        results = CASES[name].run("cudnn", "bfloat16")
    assert lowest_db(results, CASES[name].expected("bfloat16")) > BFLOAT16_DB


def test_only_rows_that_it_cannot_take_go_elsewhere():
    @jax.jit
    def fits(positions):
        return cudnn.documents(jnp.maximum(jnp.arange(positions.shape[1]) - positions, 0)).fit

    packed = {name: case.positions for name, case in CASES.items() if case.positions is not None}
    assert [name for name in packed if not fits(packed[name])] == [
        "one document too many",
        "positions that skip",
    ]


@pytest.mark.skipif(cudnn.KEEPS_GROUPED_KEYS_APART, reason="this jax has the right offsets")
def test_this_jax_would_get_grouped_keys_wrong(monkeypatch):
    monkeypatch.setattr(cudnn, "KEEPS_GROUPED_KEYS_APART", True)
    case = Case(10, positions=positions_of([4, 6], [10]))
    with pretend_gpu():
        assert not lowest_db(case.run("cudnn", "bfloat16"), case.expected("bfloat16")) > 20


@pytest.mark.parametrize("applies", [True, False])
def test_on_a_mesh_each_device_has_its_own_documents_and_each_layer_its_window(applies):
    case = Case(2 * MOST + 2, positions=TOO_MANY, window=5 if applies else None)
    mask = Mask(reach=jnp.asarray(TOO_MANY + 1), window=Window(5, 0.5, applies))
    with pretend_gpu(), sharding.using(sharding.make_mesh("fsdp=2,tensor=4")):
        results = case.run("cudnn", "bfloat16", mask)
    assert lowest_db(results, case.expected("bfloat16")) > BFLOAT16_DB


LONG = Call(1, 8192, 32, 8, 128, "bfloat16")


@pytest.mark.parametrize(
    ("gpu", "changes", "expected"),
    [
        ("h100", {"packed": True, "windowed": True, "head_size": 256}, "cudnn, NVIDIA's"),
        ("a100", {"windowed": True}, "cudnn, NVIDIA's"),
        ("a100", {"packed": True}, "blockwise, .* Hopper"),
        ("a100", {"head_size": 256}, "blockwise, .* up to 128"),
        ("v100", {}, "blockwise, .* Ampere"),
        ("h100", {"dropout": True}, "blockwise, .* dropout"),
        ("h100", {"dtype": "float32"}, "blockwise, .* not float32"),
        ("h100", {"packed": True, "rows": 64}, "blockwise, .* 32-bit"),
        ("h100", {"head_size": 12, "tokens": 197}, "plain, since the rows are short"),
    ],
)
def test_the_choice_names_its_reason(gpu, changes, expected):
    call = LONG._replace(**changes)
    with pretend_gpu(gpu):
        device = fp8.hardware.current()
        assert re.match(f"Attention: {expected}", choose("auto", call, device).describe())
        if not expected.startswith("cudnn"):
            with pytest.raises(fp8.UserError, match="Set attention to auto or blockwise"):
                choose("cudnn", call, device)


def test_generation_works_for_a_model_that_asks_for_cudnn():
    assert choose("cudnn", LONG._replace(cached=True), fp8.hardware.current()).name == "blockwise"


SMALL = Call(1, 2048, 4, 2, 8, "bfloat16", packed=True, windowed=True)


def test_a_sound_kernel_passes_its_first_use():
    with pretend_gpu(attached=True):
        assert choose("auto", SMALL, fp8.hardware.current()).name == "cudnn"


@pytest.mark.parametrize("fault", ["disagrees", "fails"])
def test_a_faulty_kernel_is_not_used(fault, monkeypatch):
    sound = attention_oracle._as_cudnn

    def faulty(*operands):
        *arrays, params = operands
        if fault == "fails":
            raise RuntimeError("No execution plans support the graph.")
        return sound(
            *arrays, params | {"sliding_window_length": params["sliding_window_length"] + 1}
        )

    monkeypatch.setattr(attention_oracle, "_as_cudnn", faulty)
    jax.clear_caches()
    warn_once.cache_clear()
    with pretend_gpu(attached=True):
        device = fp8.hardware.current()
        with pytest.warns(fp8.Fp8Warning, match=f"A slower attention .* it {fault}"):
            assert choose("auto", SMALL, device).name == "blockwise"
        with pytest.raises(fp8.UserError, match=f"it {fault}"):
            choose("cudnn", SMALL, device)
    jax.clear_caches()
