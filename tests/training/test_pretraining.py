"""The manual's pre-training job, shrunk."""

import json
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import manual
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from toy_training import records

from nnx_fp8.models import open_source
from nnx_fp8.scripts import export, prepare, train_gpt
from nnx_fp8.scripts.common.flags import Flags
from nnx_fp8.training.usage import Usage

PAGE = manual.ROOT / "docs/pretraining.md"
SHRUNK = "--layers 2 --width 32 --heads 4 --kv-heads 2 --hidden 64 --context 16 --tokenizer byte"
SHRUNK += " --steps 30 --warmup-steps 2 --learning-rate 0.01 --eval-batches 4 --sample-tokens 0"
SHRUNK += " --batch-size 16 --microbatches 2 --vocab-size 256"
COMMANDS = [command[1:] for command in manual.commands(PAGE)]
*PREPARING, DRY, TRIAL, STABLE, AMENDING, RESUMING, EXPORT = COMMANDS


@pytest.fixture
def job_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(re.search("```yaml\n(.*?)```", PAGE.read_text("utf-8"), re.S)[1])


@pytest.mark.compiled
def test_the_manuals_dry_run(job_file, capsys, monkeypatch):
    # test_dry_run.py covers the comparison with BF16, which would be a second compile.
    monkeypatch.setattr(Flags, "in_bf16", lambda _: sys.exit())
    with pytest.raises(SystemExit):
        train_gpt.main([*DRY, *SHRUNK.split(), "--one-pass=never"])
    assert "It fits the H100's 85.5 GB" in capsys.readouterr().out and not Path("runs").exists()


@pytest.mark.slow
def test_the_manuals_job_on_8_devices(job_file, capsys):
    for folder in ("web", "code"):
        Path(folder).mkdir()
    for shard in range(2):
        table = pyarrow.table({"text": [f"page {i} of the web" for i in range(200)]})
        pyarrow.parquet.write_table(table, f"web/{shard}.parquet")
    lines = "".join(json.dumps({"text": f"x = {i} + y"}) + "\n" for i in range(200))
    Path("code/a.jsonl.zst").write_bytes(zstandard.compress(lines.encode()))
    for command in PREPARING:
        prepare.main([*command, "--tokenizer=byte"])
    for command in (TRIAL, [*STABLE, "--stop-at=20"]):
        train_gpt.main([*command, *SHRUNK.split()])
    train_gpt.main([*AMENDING, "--stop-at=25"])
    train_gpt.main(RESUMING)
    said, log = capsys.readouterr().out, records("runs/1b")
    assert "on 8 devices" in said and "80.00% of the rows" in said and "Attention: plain" in said
    assert [line["tokens"] for line in log] == [2560, 5120, 7680]
    assert log[-1]["val_loss"] < 0.6 * math.log(256) and log[1]["learning_rate"] > 0.0099
    assert "Amended after step 20" in said and "from step 25" in said
    assert 0.98 < log[-1]["shadow_grad_cosine"] < 1 and "val_loss/code" in log[-1]
    assert list(Path("runs/1b/profile").rglob("*.xplane.pb"))
    export.main(EXPORT)
    assert len(open_source("my-1b").stored_casts()) == 2 * 4


@pytest.mark.parametrize(
    ("kind", "mfu"), [("NVIDIA H100 80GB HBM3", 0.5), ("NVIDIA H100 PCIe", None)]
)
def test_mfu_is_given_where_the_peak_is_known(kind, mfu):
    stats = {"peak_bytes_in_use": 3 << 20}
    device = SimpleNamespace(device_kind=kind, platform="gpu", memory_stats=lambda: stats)
    usage = Usage(("tokens", 100), 989e12 * 8, SimpleNamespace(local_devices=[device], size=8))
    figures = usage.figures(units=700, seconds=2.0)
    assert figures.pop("mfu", None) == mfu
    assert figures == {"tokens": 700, "tokens_per_second": 50, "peak_memory_mib": 3}
