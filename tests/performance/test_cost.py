"""The cost model on programs whose time can be worked out by hand."""

import jax
import jax.numpy as jnp
import pytest

from nnx_fp8.diagnostics.compiled import cost, gpus, offline, ptx, schedule
from nnx_fp8.diagnostics.compiled.schedule import Kernel, Repeat, Transfer, Wait
from nnx_fp8.ops.attention import Mask, Window, attention

LAUNCH = 0.0025


def kernel(unit=None, tflop=0.0, gb=0.0):
    return Kernel(unit, tflop * 1e12, gb * 1e9, "", "")


def transfer(name, gb, *, op="all-gather", devices=8, span=8, blocks=False):
    return Transfer(name, op, gb * 1e9, devices, span, blocks)


@pytest.mark.parametrize(
    ("event", "ms"),
    [
        (kernel("bf16", tflop=0.7, gb=1), 1),
        (kernel("fp8", tflop=1.3), 1),
        (kernel("tf32", tflop=0.35), 1),
        (kernel("fp8", tflop=0.1, gb=2.9), 1),  # A matmul may be bound by its bytes.
        (kernel("attention", tflop=0.55), 1),
        (kernel("attention_backward", tflop=0.45), 1),
        (Repeat(3, [kernel(gb=2.9)]), 3 + 2 * LAUNCH),
    ],
)
def test_an_h100s_rates(event, ms):
    assert cost.price("h100", [event]).ms == pytest.approx(ms + LAUNCH, rel=2e-3)


def test_fp4_takes_half_of_fp8s_time_on_a_b200():
    fp4, fp8 = (cost.price("b200", [kernel(unit, 1)]).parts[cost.FP8] for unit in ("fp4", "fp8"))
    assert fp8 == pytest.approx(2 * fp4)


@pytest.mark.parametrize(
    ("events", "waited"),
    [
        ([transfer("a", 0.35), kernel(gb=5.8), Wait("a")], 0),
        ([transfer("a", 0.35, blocks=True), kernel(gb=5.8)], 1.02),
        ([transfer("a", 0.7), kernel(gb=2.9), Wait("a")], 1.02 - LAUNCH),
        ([transfer("a", 0.35), transfer("b", 0.35), Wait("b"), Wait("a")], 2.04),  # One link.
        ([transfer("a", 0.05, devices=2, span=9, blocks=True)], 1.02),  # Between two machines.
    ],
)
def test_a_transfer_costs_the_wait_for_it(events, waited):
    assert cost.price("h100", events).parts.get(cost.LINKS, 0) == pytest.approx(waited)


def test_a_hidden_transfer_still_costs_its_bytes_in_memory():
    events = [transfer("a", 0.35)._replace(memory_bytes=0.29e9), kernel(gb=5.8), Wait("a")]
    assert cost.price("h100", events).parts[cost.LINKS] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("replica_groups={{0,8},{1,9}}", (2, 9)),
        ("replica_groups=[2,8]<=[16], dimensions={0}", (8, 8)),
        ("replica_groups=[8,2]<=[2,8]T(1,0), dimensions={0}", (2, 9)),
        ("replica_groups=mesh['data'=2,'fsdp'=8] {'fsdp'}", (8, 8)),
        ("replica_groups=mesh['data'=2,'fsdp'=8] {'data'}", (2, 9)),
        ("replica_groups=mesh['axis_0'=16] {'axis_0':(1)2}", (2, 9)),
        ("replica_groups={}", (16, 16)),
    ],
)
def test_groups_of_devices_as_xla_writes_them(text, expected):
    assert schedule._group(text, 16) == expected


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", None),
        *((name.upper(), name) for name in gpus.GPUS),
    ],
)
def test_gpus_by_the_name_that_jax_gives(kind, name):
    assert gpus.gpu_named(kind) == name


def compiled(function, *shapes):
    with offline.with_cudnn("h100"):
        lowered = offline.lower_for("h100", function, *shapes)
        return ptx.compile_and_inspect(lowered, offline.PATHS["cublas"])


@pytest.mark.compiled
def test_float32_is_tf32_unless_it_asks_for_more():
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    program = compiled(lambda x: jnp.dot(x @ x, x, precision="highest"), x)
    assert [matmul.format for matmul in program.matmuls] == ["tf32", "f32"]


@pytest.mark.compiled
def test_the_bytes_that_cross_the_links():
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))
    rows = jax.ShapeDtypeStruct((8, 2**18), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))

    def everywhere(x):
        return jax.lax.with_sharding_constraint(x, jax.P())

    gathering = compiled(everywhere, rows)
    (event,) = (event for event in gathering.schedule if isinstance(event, Transfer))
    assert gathering.link_mib == 7 and event.memory_bytes == (1 + 8) * 2**20
    assert compiled(lambda x: everywhere(x.sum(0)), rows).link_mib == 2 * 7 / 8


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("implementation", "window", "keys"),
    [
        ("cudnn", None, 2048),
        ("cudnn", (1024, 0.75), 0.75 * 896 + 0.25 * 2048),
        ("blockwise", None, 2560),  # Blocks on the diagonal are multiplied whole.
    ],
)
def test_attentions_flops_for_packed_rows(implementation, window, keys):
    def both_passes(q, reach, applies):
        mask = Mask(reach=reach, window=window and Window(*window, applies))
        y, pull_back = jax.vjp(
            lambda q: attention(q, q, q, mask, scale=1.0, implementation=implementation), q
        )
        return y, pull_back(y)

    shapes = ((1, 4096, 2, 64), "bfloat16"), ((1, 4096), "int32"), ((), "bool")
    program = compiled(both_passes, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert program.flops == pytest.approx(7 * 2 * 4096 * 2 * 64 * keys)
    assert cost.ATTENTION in cost.price("h100", program.schedule).parts
