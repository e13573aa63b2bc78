"""The manual's figures for whole 8B jobs, from the rows of `benchmark --suites jobs`."""

import functools

import pytest

from nnx_fp8.scripts.benchmarking.jobs import JOBS

pytestmark = [pytest.mark.compiled, pytest.mark.release]


@functools.cache
def figures(name):
    return JOBS[name].predict().figures()


def speed(name):
    return figures(name)["tokens_per_second"]


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if job.published])
def test_the_model_is_within_15_percent_of_a_published_timing(name):
    assert 1 / speed(name) == pytest.approx(1 / JOBS[name].published, rel=0.15)


def test_packing_costs_little():
    assert speed("qwen, packed") >= 0.9 * speed("qwen")
    assert speed("qwen, packed") >= 1.3 * speed("qwen, packed, bf16")
    assert figures("qwen, packed")["memory_gb"] < 25


def test_llama_with_remat_dots():
    assert speed("llama, remat dots") >= 13_000


def test_a_mixture_of_experts_on_16_gpus():
    job = figures("mixture, kernels")
    assert job["fits"] and job["link_gb"] < 120 and job["tokens_per_second"] >= 5000
    # With experts this small, FP8 by itself only draws level.
    assert speed("mixture") == pytest.approx(speed("mixture, bf16"), rel=0.05)


def test_long_rows_fit():
    assert figures("llama, packed 32k")["memory_gb"] < 70
    assert figures("qwen, lora, packed 16k, one gpu")["fits"]


def test_muon_adds_little_to_the_links():
    assert figures("llama, muon")["link_gb"] - figures("llama")["link_gb"] < 20


def test_lora_on_a_compressed_8b_model_takes_half_of_a_24_gb_gpu():
    flags = {"context": 2048, "param_dtype": "bfloat16", "compress_base": True}
    assert JOBS["qwen, lora, packed 16k, one gpu"].predict(**flags).figures()["memory_gb"] < 12
