"""What only real processes can show."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import kill_at_random
import numpy as np
import pytest
from toy_training import (
    SMALL_GPT,
    Net,
    assert_same_bits,
    fit,
    records,
    saved_arrays,
    train_gpt_command,
)

from nnx_fp8.scripts import train_gpt

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]
TIMEOUT = 600


@contextlib.contextmanager
def launched(*flags, devices=1, command=train_gpt_command, **environment):
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    with subprocess.Popen(
        command(*flags),
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


@contextlib.contextmanager
def launched_twice(*flags, devices):
    address = free_address()
    flags += ("--coordinator", address, "--processes=2")
    options = {"devices": devices, "JAX_COORDINATOR_BIND_ADDRESS": address}
    options["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    with (
        launched(*flags, "--process-id=0", **options) as first,
        launched(*flags, "--process-id=1", **options) as second,
    ):
        yield first, second


def output_of(process, status=0):
    output, _ = process.communicate(timeout=TIMEOUT)
    assert process.returncode == status and "Traceback" not in output, output
    return output


def wait_for(process, start):
    seen = []
    for line in process.stdout:
        if line.startswith(start):
            return
        seen.append(line)
    pytest.fail("".join(seen))


def test_a_new_process_resumes_a_model_of_ones_own_bit_for_bit(tmp_path):
    fit(Net(), tmp_path / "whole", steps=20)
    fit(Net(), tmp_path / "parts", steps=20, stop_at=10)
    program = "from toy_training import Net, fit\n"
    program += f"fit(Net(), {str(tmp_path / 'parts')!r}, steps=20)"
    subprocess.run([sys.executable, "-c", program], cwd=TESTS, check=True, timeout=TIMEOUT)
    assert len(records(tmp_path / "whole")) == 20
    assert records(tmp_path / "parts") == records(tmp_path / "whole")
    assert_same_bits(saved_arrays(tmp_path / "parts"), saved_arrays(tmp_path / "whole"))


def test_two_processes_train_on_a_mix_stop_together_and_amend_it_and_one_goes_on(tmp_path):
    run, alone = tmp_path / "run[1]", tmp_path / "alone"
    for letters in ("abcdefgh", "stuvwxyz"):
        text = "".join(np.random.default_rng(0).choice(list(letters), 2000))
        (tmp_path / f"{letters[0]}.txt").write_text(text)
    flags = ["--mix", f"{tmp_path / 'a.txt'}=0.7", f"{tmp_path / 's.txt'}=0.3"]
    flags += ["--dropout=0.1", "--log-every=1", "--decay=constant", "--warmup-steps=2"]
    flags += ["--learning-rate=3e-5"]
    with launched_twice(
        *flags, "--out", run, "--steps=100000", "--mesh=data=2,fsdp=2", devices=2
    ) as (first, second):
        wait_for(first, "step 3/")
        second.send_signal(signal.SIGTERM)
        assert "Paused at step" in output_of(first, 128 + signal.SIGTERM)
        assert "loss" not in output_of(second, 128 + signal.SIGTERM)
    paused = records(run)[-1]["step"]

    # With the tensor axis across them, both processes must feed the same rows.
    before = [*flags, "--out", str(alone), "--steps=100000", f"--stop-at={paused}"]
    flags[1] = f"{tmp_path / 'a.txt'}=0.1"
    flags += ["--amend"]
    with launched_twice(
        *flags,
        "--out",
        run,
        "--steps",
        paused + 3,
        "--mesh=tensor=2",
        "--checkpoint-every=1",
        devices=1,
    ) as pair:
        assert f"from step {paused}" in output_of(pair[0])
        output_of(pair[1])

    train_gpt.main([*SMALL_GPT, *before])
    for out in (run, alone):
        train_gpt.main([*SMALL_GPT, *flags, "--out", str(out), f"--steps={paused + 6}"])
    assert [line["step"] for line in records(run)] == list(range(1, paused + 7))
    np.testing.assert_allclose(
        [line["loss"] for line in records(run)],
        [line["loss"] for line in records(alone)],
        rtol=1e-3,
    )


@pytest.mark.release
def test_two_processes_share_experts_are_killed_and_resume_bit_for_bit(tmp_path):
    flags = ["--preset=moe-tiny", "--hidden=32", "--mesh=expert=2", "--log-every=1", "--steps=20"]
    flags += ["--batch-size=16", "--context=64", "--checkpoint-every=3"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    with launched_twice(*flags, "--out", killed, devices=1) as pair:
        wait_for(pair[0], "step 8/")
    for out in (killed, whole):
        with launched_twice(*flags, "--out", out, devices=1) as pair:
            assert ("from step" in output_of(pair[0])) == (out == killed)
            output_of(pair[1])
    assert records(killed) == records(whole)
    assert records(whole)[0]["smallest_expert_load"] < 1 < records(whole)[0]["largest_expert_load"]
    assert_same_bits(saved_arrays(killed), saved_arrays(whole))

    train_gpt.main([*SMALL_GPT, *flags, "--out", str(killed), "--mesh=tensor=2", "--steps=21"])
    before, after = (line["loss"] for line in records(killed)[-2:])
    assert after == pytest.approx(before, rel=0.1)
    with pytest.raises(SystemExit, match="2"):
        train_gpt.main([*SMALL_GPT, *flags, "--out", str(tmp_path / "odd"), "--mesh=expert=8"])


def test_two_processes_feed_each_row_once_in_any_order_of_axes_and_devices():
    address, script = free_address(), Path(__file__).with_name("feed_meshes.py")
    options = {"devices": 4, "JAX_COORDINATOR_BIND_ADDRESS": address}
    options["command"] = lambda number: [sys.executable, script, address, number]
    with launched("0", **options) as first, launched("1", **options) as second:
        output_of(first)
        output_of(second)


def test_sigterm_before_the_first_step_ends_several_processes(tmp_path):
    with launched_twice("--out", tmp_path, "--steps=100000", devices=1) as pair:
        wait_for(pair[0], "GPT of")
        for process in reversed(pair):
            process.send_signal(signal.SIGTERM)
        assert "step 1" not in output_of(pair[0], -signal.SIGTERM)
        output_of(pair[1], -signal.SIGTERM)


def test_a_run_survives_being_killed(tmp_path):
    """It also holds the script, resumed by new processes, to an unbroken run's bits."""
    assert "in mid-save" in kill_at_random.check(tmp_path, kills=3, seed=0)
