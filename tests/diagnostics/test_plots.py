import json

import numpy as np
import oracle
import pytest
from fp8_helpers import linear, products
from oracle import normal

import nnx_fp8 as fp8


def test_amax_history_draws_amaxes_and_scales_oldest_first():
    layer = linear(normal(0, 4, 4), fp8.DelayedScaling(history_len=3))
    with pytest.raises(fp8.UserError, match="No amax is recorded"):
        fp8.plots.amax_history(layer)
    for amax in (2, 8, 4):
        products(layer, normal(1, 4, 4, amax=amax), normal(2, 4, 4))
    axes = fp8.plots.amax_history(layer).axes
    assert axes[0].lines[0].get_ydata().tolist() == [2, 8, 4]
    np.testing.assert_allclose(448 * axes[3].lines[0].get_ydata(), [2, 8, 8], rtol=1e-6)


def test_histogram_states_the_flushed_share():
    x = normal(0, 100, 100) * np.exp(4 * normal(1, 100, 100))
    share = np.mean(oracle.round_trip(x, oracle.E4M3) == 0)
    assert f"{share:.1%} flushed" in fp8.plots.histogram(x).axes[0].get_title()


def test_histogram_takes_both_of_nvfp4s_scales():
    x = normal(0, 64, 64)
    share = np.mean(fp8.quantize(x, "nvfp4").dequantize() == 0)
    assert f"E2M1: {share:.1%} flushed" in fp8.plots.histogram(x, "nvfp4").axes[0].get_title()


def test_losses_overlays_runs_even_in_mid_write(tmp_path):
    lines = [{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.0, "val_loss": 2.5}]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines) + '{"st')
    training, validation = fp8.plots.losses(tmp_path, {"again": tmp_path}).axes
    assert [line.get_ydata().tolist() for line in training.lines] == [[3, 2], [3, 2]]
    assert validation.lines[1].get_xydata().tolist() == [[2, 2.5]]
    with pytest.raises(fp8.UserError, match="Name a run's --out folder"):
        fp8.plots.losses(tmp_path / "nothing")
