"""Made the fixtures beside it. It runs on commit 0158272, not on this tree:

    PYTHONPATH=CHECKOUT_OF_0158272 python make.py

Never make them again with later code. Add new ones beside them when a format changes.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from nnx_fp8.data import tasks
from nnx_fp8.models import GPT, load_run
from nnx_fp8.scripts import export, train_gpt
from nnx_fp8.training import storage

HERE = Path(__file__).parent.absolute()
sys.path.append(str(HERE.parent))
import stored_data  # noqa: E402

SMALL = "--layers 1 --heads 2 --width 8 --context 16 --batch-size 4 --steps 4 --warmup-steps 1"
SMALL += " --log-every 1 --eval-batches 2 --sample-tokens 0 --learning-rate 0.03"
RUNS = {
    "lora_run": "--data data/two --lora-rank 2 --compress-base --recipe rowwise",
    "chat_run": "--data data/chats --tokenizer byte --preset llama-tiny --kv-heads 1 --hidden 16",
}


def commit_without_path(folder, *args, commit=storage.commit):
    (storage.unfinished(folder) / "arrays/commit_success.txt").write_text("Committed.")
    commit(folder, *args)


# A run would store where its data lay on this machine, and Orbax where it wrote.
tasks._absolute, storage.commit = str, commit_without_path
os.chdir(HERE)
os.environ["NNX_FP8_CACHE"] = "scratch"
stored_data.write("data")
ids, expected = np.arange(8)[None], {}
for name, flags in RUNS.items():
    train_gpt.main(f"{SMALL} {flags} --out scratch/{name}".split())
    train_gpt.main(f"{SMALL} {flags} --out {name} --stop-at 2".split())
    lines = Path(f"scratch/{name}/metrics.jsonl").read_text().splitlines()
    expected[f"{name} losses"] = [json.loads(line)["loss"] for line in lines]
    expected[f"{name} val_loss"] = json.loads(lines[-1])["val_loss"]
    expected[f"{name} logits"] = load_run(name, recipe=None)(ids)[0, -1, :8].tolist()
    Path(name, "checkpoints/.lock").unlink(missing_ok=True)
export.main(["chat_run", "--out", "export", "--format", "fp8"])
expected["export logits"] = GPT.from_pretrained("export", recipe=None)(ids)[0, -1, :8].tolist()
for entry in Path("scratch/data-v1").glob("*/"):  # Their names are hashes of absolute paths.
    shutil.copytree(entry, Path("cache", entry.name.partition("-")[0]))
Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
shutil.rmtree("scratch")
shutil.rmtree("data")
