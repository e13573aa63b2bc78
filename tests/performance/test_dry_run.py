"""The dry run compiles the step that a run takes, and says what stands in its way."""

import json

import jax
import pytest

from nnx_fp8.scripts import train_gpt, train_vit
from nnx_fp8.scripts.common.job import Job
from nnx_fp8.training.programs import Programs

SMALL = "--layers 1 --width 32 --heads 2 --batch-size 4 --steps 2"
KEYS = "memory_gb fits link_gb tflop fp8_share attention step_ms tokens_per_second speedup"


class Reached(Exception):
    pass


@pytest.mark.parametrize("kind", ["text", "chats", "images"])
@pytest.mark.slow
def test_it_lowers_the_very_program_that_the_run_does(kind, tmp_path, monkeypatch):
    row = {"prompt": "2 + 2 =", "completion": " 4"} if kind == "chats" else {"text": "abcdef" * 9}
    data = tmp_path / "rows.jsonl"
    data.write_text(
        "".join(json.dumps({k: f"{i}{v}" for k, v in row.items()}) + "\n" for i in range(40))
    )
    script, flags = train_gpt, f"--data {data} --tokenizer byte --context 16 --microbatches 2"
    if kind == "text":
        flags += " --mask-documents --skip-spikes --one-pass always"
    elif kind == "images":
        script, flags = train_vit, "--augment shift-flip --image-size 8 --patch-size 4"
    lower = Programs.lower

    def stop_there(*args):
        raise Reached(lower(*args).as_text())

    def program(more):
        with pytest.raises(Reached) as reached:
            script.main(f"{SMALL} {flags} --mesh fsdp=2 --out {tmp_path / 'run'} {more}".split())
        # Only the data knows the mean and the deviation of its pixels, which are constants.
        return [
            line for line in str(reached.value).splitlines() if "stablehlo.constant" not in line
        ]

    monkeypatch.setattr(Programs, "lower", stop_there)
    dry = program("--dry-run")
    assert not (tmp_path / "run").exists()
    assert dry == program("")


def dry_run(capsys, flags, script=train_gpt):
    script.main(f"--dry-run --json {flags}".split())
    printed = capsys.readouterr()
    figures = json.loads(printed.out)
    assert list(figures) == KEYS.split()
    return figures, printed.err


def test_without_a_gpu_there_is_memory_but_no_time(capsys):
    figures, said = dry_run(capsys, f"{SMALL} --recipe none --context 300")
    assert figures["memory_gb"] > 0 and figures["step_ms"] is figures["fits"] is None
    assert figures["attention"] == "blockwise" and "this is no NVIDIA GPU" in said


def test_json_needs_a_dry_run(capsys):
    with pytest.raises(SystemExit, match="2"):
        train_gpt.main(["--json"])
    assert "add --dry-run" in capsys.readouterr().err


def dtype_of(monkeypatch, flags):
    jobs = []
    monkeypatch.setattr(train_gpt, "train_and_sample", jobs.append)
    train_gpt.main(flags.split())
    return jobs[0].model.config.dtype


@pytest.mark.slow
def test_an_accelerator_gets_bfloat16_but_a_stored_run_keeps_its_dtype(tmp_path, monkeypatch):
    flags = f"{SMALL} --recipe none --eval-batches 1 --out {tmp_path}/"
    monkeypatch.setattr(train_gpt, "train_and_sample", Job.train)
    train_gpt.main(f"{flags}old --stop-at 1".split())
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert dtype_of(monkeypatch, f"{flags}new") == "bfloat16"
    assert dtype_of(monkeypatch, f"{flags}new --dtype float32") == "float32"
    assert dtype_of(monkeypatch, f"{flags}old --attention blockwise") == "float32"
    assert dtype_of(monkeypatch, f"{flags}new --init-from {tmp_path}/old") == "float32"


@pytest.mark.compiled
@pytest.mark.release
def test_a_job_that_is_bound_by_links_is_told_so(capsys):
    flags = "--preset llama3-8b --layers 1 --vocab-size 256 --context 128 --mask-documents"
    figures, said = dry_run(capsys, f"{flags} --target h100")
    weights = 4096 * (6144 + 4096 + 3 * 14336)
    # Under FSDP a GPU sends 7/8 of each kernel, in FP8, and as much of its gradient, in bfloat16.
    assert 3 <= figures["link_gb"] * 1e9 / (7 / 8 * weights) <= 4.1
    assert figures["fits"] and figures["attention"] == "cudnn" and figures["fp8_share"] > 0.98
    assert figures["tokens_per_second"] == pytest.approx(128e3 / figures["step_ms"])
    assert f"{figures['speedup']:.2f} times as fast" in said
    assert "bound by the links" in said and "repeat" not in said


@pytest.mark.compiled
@pytest.mark.release
def test_every_microbatch_is_counted_when_xla_pipelines_their_loop(capsys):
    flags = "--preset llama3-8b --layers 3 --width 256 --heads 2 --kv-heads 2 --hidden 512"
    flags += " --vocab-size 512 --context 128 --batch-size 48 --microbatches 6 --remat none"
    figures, _ = dry_run(capsys, f"{flags} --recipe none --target h100")
    weights = 3 * 256 * (4 * 256 + 3 * 512) + 256 * 512
    attention = 3 * 14 * 256 * 64  # Seven products, over half of the keys.
    assert figures["tflop"] * 1e12 == pytest.approx(6 * 128 * (6 * weights + attention), rel=0.01)


@pytest.mark.compiled
def test_devices_that_repeat_each_others_work_are_noticed(capsys):
    flags = "--layers 1 --width 135 --heads 3 --hidden 135 --mesh tensor=8 --recipe none"
    assert "repeat each other's work" in dry_run(capsys, f"{flags} --target h100")[1]


@pytest.mark.compiled
@pytest.mark.release
def test_a_vit_that_does_not_fit_is_told_what_to_change(capsys):
    flags = "--preset l16 --scan-layers --batch-size 1024 --recipe none --target l4"
    figures, said = dry_run(capsys, flags, train_vit)
    assert not figures["fits"] and figures["attention"] == "cudnn" and figures["speedup"] == 1
    assert "does not fit the L4's 24.2 GB" in said and "--remat full" in said
