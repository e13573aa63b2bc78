"""As kill_at_random.py, with the run and its data in a bucket. It needs SeaweedFS's `weed`.

    python tests/kill_in_bucket.py --kills 20

Every launch gets an empty disk. After the kills, the server itself is killed in mid-upload, twice:
once it comes back while the run retries, and once only after the run has given up.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import s3_server
import tyro
from kill_at_random import SAVE_EVERY, finish, wait_until
from toy_training import SMALL_GPT, assert_same_bits, records, saved_arrays

from nnx_fp8 import buckets
from nnx_fp8.training.checkpoint import copies, storage

RUN, DATA = f"{s3_server.BUCKET}/broken", f"{s3_server.BUCKET}/corpus"
# The script, but one that waits less for a dead run and for a dead server.
IMPATIENT = """
import sys
from nnx_fp8 import buckets
from nnx_fp8.scripts import train_gpt
from nnx_fp8.training import lease

lease.BEAT_SECONDS, buckets.RETRY_SECONDS = 0.5, float(sys.argv.pop(1))
train_gpt.main()
"""


def check(folder: Path, server: s3_server.Server, kills: int, seed: int) -> list[bool]:
    """Returns for each kill whether it cut an upload short."""
    rng, steps = random.Random(seed), 3 * SAVE_EVERY * (kills + 5)
    bucket = buckets.Bucket(RUN)
    text = " ".join(str(rng.random()) for _ in range(2000))
    buckets.Bucket(DATA).write("numbers.txt", text.encode())

    def launch(out, *flags, retry=300):
        flags += (f"--steps={steps}", f"--checkpoint-every={SAVE_EVERY}", "--eval-every=6")
        flags += ("--log-every=1", "--dropout=0.1", f"--out={out}", f"--data={DATA}")
        disk = {"NNX_FP8_CACHE": tempfile.mkdtemp(dir=folder), "JAX_PLATFORMS": "cpu"}
        disk["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")  # It only saves time.
        disk["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        command = [sys.executable, "-c", IMPATIENT, str(retry), *SMALL_GPT, *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=os.environ | disk, text=True, **pipes)

    def await_line(process, text):
        wait_until(process, lambda: text in process.stdout.readline())

    def uploading():
        names = bucket.list("checkpoints")
        begun = {"/".join(name.split("/")[:2]) for name in names if "/step-" in name}
        return bool(begun) and max(begun) not in copies.whole_checkpoints(names)

    def assert_newest_is_right():
        if storage.saved_steps(storage.local_run(RUN)):
            step = storage.read_metadata(RUN)["step"]
            assert_same_bits(saved_arrays(RUN, step), saved_arrays(folder / "whole", step))

    def break_server(process):
        await_line(process, "step ")
        wait_until(process, uploading)
        server.kill()

    landed = []
    finish(launch(folder / "whole", f"--keep-checkpoints={steps}"))
    for index in range(kills):
        moment = ("upload", "step", "upload", "start")[index % 4]
        with launch(RUN) as process:
            try:
                for _ in range(1 if moment == "start" else rng.randint(1, 2 * SAVE_EVERY)):
                    await_line(process, "GPT of" if moment == "start" else "step ")
                if moment == "upload":
                    wait_until(process, uploading)
                else:
                    time.sleep(rng.uniform(0, 3 if moment == "start" else 0.5))
            finally:
                process.kill()
        assert process.returncode < 0, "The run ended before it could be killed."
        landed.append(moment != "start" and uploading())
        assert_newest_is_right()

    with launch(RUN, retry=0) as process:
        break_server(process)
        said, _ = process.communicate()
    assert process.returncode == 2 and "its upload failed" in said, said
    server.start()
    assert_newest_is_right()
    with launch(RUN) as process:
        break_server(process)
        await_line(process, "Trying again")
        server.start()
        finish(process)

    assert_same_bits(saved_arrays(RUN, steps), saved_arrays(folder / "whole", steps))
    assert records(storage.local_run(RUN, "metrics.jsonl")) == records(folder / "whole")
    assert not uploading() and len(storage.saved_steps(storage.local_run(RUN))) <= 4
    return landed


def main(kills: int = 20, seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as name, s3_server.running(Path(name, "s3")) as server:
        os.environ.update(server.environment, NNX_FP8_CACHE=f"{name}/cache")
        landed = check(Path(name), server, kills, seed)
    print(f"Identical after {kills} kills, {sum(landed)} of them in mid-upload, and two outages.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
