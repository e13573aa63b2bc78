"""Kills a training run again and again, and checks that this changes nothing.

    python tests/kill_at_random.py --kills 20

After every SIGKILL the newest checkpoint must equal an unbroken run's of the same step, bit for
bit. In the end so must the last one, and metrics.jsonl.
"""

import os
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tyro
from toy_training import assert_same_bits, records, saved_arrays, train_gpt_command

from nnx_fp8.training.checkpoint import storage

SAVE_EVERY = 4


def launch(run: Path, steps: int, *flags: str) -> subprocess.Popen:
    flags += (f"--steps={steps}", f"--checkpoint-every={SAVE_EVERY}", "--eval-every=6")
    return subprocess.Popen(
        train_gpt_command("--out", run, "--log-every=1", "--dropout=0.1", *flags),
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        text=True,
    )


def finish(process: subprocess.Popen) -> None:
    output, _ = process.communicate()
    assert process.returncode == 0, output


def wait_until(process: subprocess.Popen, condition: Callable[[], object]) -> None:
    while not condition():
        assert process.poll() is None, "The run ended before it could be killed."
        time.sleep(0.001)


def saving(run: Path) -> bool:
    """Whether a checkpoint is half written. One that is half deleted is older than the newest."""
    newest = storage.folder_of(run, max(storage.saved_steps(run), default=0))
    return any(folder.name > newest.name for folder in run.glob("checkpoints/step-*.partial"))


def await_moment(process: subprocess.Popen, run: Path, moment: str, rng: random.Random) -> None:
    def await_line(start: str) -> None:
        wait_until(process, lambda: process.stdout.readline().startswith(start))

    if moment == "start":  # While it restores, tidies up or compiles.
        await_line("GPT of")
        time.sleep(rng.uniform(0, 1))
    else:
        for _ in range(rng.randint(1, 3 * SAVE_EVERY)):
            await_line("step ")
        if moment == "save":
            wait_until(process, lambda: saving(run))
        time.sleep(rng.uniform(0, 0.1 if moment == "save" else 0.5))


def check(folder: Path, kills: int, seed: int) -> list[str]:
    """Returns where each kill landed."""
    rng, steps = random.Random(seed), 10 * kills + 30
    whole, broken = folder / "whole", folder / "broken"
    finish(launch(whole, steps, f"--keep-checkpoints={steps}"))
    landed = []
    for index in range(kills):
        moment = ("step", "save", "start", "save")[index % 4]
        with launch(broken, steps) as process:
            try:
                await_moment(process, broken, moment, rng)
            finally:
                process.kill()
        assert process.returncode < 0, "The run ended before it could be killed."
        interrupted = moment != "start" and saving(broken)  # Else it may be an earlier kill's.
        landed.append("in mid-save" if interrupted else f"not in a save ({moment})")
        saved = storage.saved_steps(broken)
        if saved:
            assert_same_bits(saved_arrays(broken, saved[-1]), saved_arrays(whole, saved[-1]))
        print(f"Kill {index + 1}: {landed[-1]}, with checkpoints at {saved}.", flush=True)
    finish(launch(broken, steps))
    assert_same_bits(saved_arrays(broken, steps), saved_arrays(whole, steps))
    assert records(broken) == records(whole)
    assert [record["step"] for record in records(broken)] == list(range(1, steps + 1))
    return landed


def main(kills: int = 20, seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as folder:
        landed = check(Path(folder), kills, seed)
    print(f"Identical after {kills} kills, {landed.count('in mid-save')} of them in mid-save.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
