"""How a run and a script end: in NaN, out of memory, on a signal, or with nobody reading."""

import io
import os
import pty
import signal
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from toy_training import Line, batch_at, dataset, fit, train_gpt_command

from nnx_fp8 import UserError
from nnx_fp8.errors import show
from nnx_fp8.scripts.common.arguments import short_errors
from nnx_fp8.training.checkpoint import storage

NAN_FROM_STEP_3 = dataset(lambda i: batch_at(i) | ({"y": np.full((8, 4), np.nan)} if i > 1 else {}))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"data": NAN_FROM_STEP_3}, "not been finite since step 3"),
        ({"evaluate": lambda model: {"loss": np.nan}}, "validation loss is not finite"),
    ],
)
def test_a_run_that_ends_in_nan_is_an_error_each_time(tmp_path, options, named):
    for _ in range(2):
        with pytest.raises(UserError, match=named):
            fit(Line(), tmp_path, steps=4, **options)
    assert storage.saved_steps(tmp_path) == [4]


def test_a_last_update_that_overflows_is_an_error_without_a_folder_too():
    with pytest.raises(UserError, match="parameters are not finite"):
        fit(Line(), steps=1, chain=optax.sgd(jnp.inf))


def error_of(flags, action, capsys):
    with pytest.raises(SystemExit, match="2"), short_errors(flags):
        action()
    return capsys.readouterr().err


@pytest.mark.parametrize("allocate", [jnp.ones, np.ones])
def test_running_out_of_memory_names_the_flags_that_help(allocate, capsys):
    message = error_of(["microbatches", "remat"], lambda: allocate(2**55)[0].item(), capsys)
    assert "Out of memory" in message and "--microbatches" in message and "--remat" in message
    assert "--mesh" not in message


def test_a_scripts_own_keywords_become_flags_and_escapes_stay_text(capsys):
    def fail():
        raise UserError("\x1b[2J.txt: lower `val_fraction`, or call `restore`.")

    expected = "error: \\x1b[2J.txt: lower --val-fraction, or call `restore`.\n"
    assert error_of(["val_fraction"], fail, capsys) == expected


def test_letters_that_a_terminal_lacks_are_spelled_out():
    screen = io.TextIOWrapper(io.BytesIO(), "cp1252")
    show("é, 語 and \x9b", screen)
    assert screen.buffer.getvalue() == b"\xe9, \\u8a9e and \\x9b\n"


def test_a_run_goes_on_when_its_output_is_closed(tmp_path, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        fit(Line(), tmp_path)
    assert storage.saved_steps(tmp_path) == [6]


def test_under_nohup_a_hangup_is_ignored():
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert fit(Line(), callback=lambda _: signal.raise_signal(signal.SIGHUP)).step == 6
    finally:
        signal.signal(signal.SIGHUP, handler)


BUSY = {
    # One call that keeps Python from running a handler, as a compilation does.
    "in native code": "import hashlib; hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)",
    "swallowed": "while True:\n try: time.sleep(1)\n except BaseException: pass",
}


@pytest.mark.slow
@pytest.mark.parametrize("busy", BUSY)
def test_ctrl_c_outside_the_loop_ends_a_script_at_once(busy):
    program = "import signal, time\nfrom nnx_fp8.scripts.common.arguments import exit_on_signal\n"
    program += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # As in a terminal.
    program += f"with exit_on_signal():\n print(flush=True)\n exec({BUSY[busy]!r})"
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == -signal.SIGINT  # A shell reports it as 130.
        finally:
            process.kill()


@pytest.fixture
def heeded_hangups():
    """Under nohup, the tests' own processes would ignore SIGHUP too."""
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, handler)


@pytest.mark.slow
@pytest.mark.usefixtures("heeded_hangups")
def test_a_terminal_that_hangs_up_leaves_a_checkpoint(tmp_path):
    ours, theirs = pty.openpty()
    command = train_gpt_command("--out", tmp_path, "--steps=100000", "--checkpoint-every=100000")
    command += ["--eval-every=100000"]
    environment = os.environ | {"TERM": "xterm", "JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            os.close(theirs)
            shown = b""
            while b"loss" not in shown:
                shown += os.read(ours, 4096)
            os.close(ours)
            process.send_signal(signal.SIGHUP)
            assert process.wait(120) == 129
        finally:
            process.kill()
    assert storage.saved_steps(tmp_path)


@pytest.mark.slow
def test_help_needs_neither_unicode_nor_a_reader():
    command, limited = train_gpt_command("--help"), os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert (
        b"--steps" in subprocess.run(command, env=limited, capture_output=True, check=True).stdout
    )
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
