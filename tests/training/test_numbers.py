"""No numeric flag of any command takes NaN, a negative number or one beyond 32 bits."""

import dataclasses
import importlib
import inspect
import typing

import pytest

from nnx_fp8 import UserError
from nnx_fp8.data.options import ImageOptions, TextOptions
from nnx_fp8.models.config import GPTConfig, ViTConfig
from nnx_fp8.recipes import RECIPES
from nnx_fp8.scripts import cli
from nnx_fp8.scripts.common.flags import Cluster, Flags, RunOptions
from nnx_fp8.scripts.common.help_pages import flag
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

HUGE = 99999999999999999999


def bad_values(kind):
    kinds = typing.get_args(kind) or [kind]
    return [-1] if int in kinds else [-1.0, float("nan")] if float in kinds else []


def refusal(capsys, *words):
    with pytest.raises(SystemExit, match="2"):
        cli.main(list(map(str, words)))
    return capsys.readouterr().err


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["nnx-fp8"])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"train-gpt --steps {HUGE}", "--steps is at most 2,147,483,647"),
        (f"train-vit --batch-size {HUGE}", "--batch-size is at most"),
        (f"train-gpt --global-layers 0 {HUGE}", "--global-layers is at most"),
        ("train-gpt --balance-weight nan", "--balance-weight must be a number"),
        ("train-gpt --weight-decay inf", "--weight-decay is at most 3.4e+38"),
        ("train-gpt --seed 4294967296", "--seed is at most 4,294,967,295"),
        (f"sample . --seed {2**64}", "--seed is at most 4,294,967,295"),
    ],
)
def test_a_number_out_of_range_is_named(capsys, line, said):
    assert said in refusal(capsys, *line.split())


def test_every_number_of_the_training_scripts_is_checked():
    groups = RunOptions, Cluster, TrainConfig, OptimizerConfig, TextOptions, ImageOptions
    for group in (*groups, GPTConfig, ViTConfig, *RECIPES.values()):
        for field in dataclasses.fields(group):
            for value in bad_values(field.type):
                with pytest.raises(UserError, match=f"^{flag(field.name)} "):
                    Flags({field.name: value}, {}).check()


@pytest.mark.parametrize("command", [x for x in cli.COMMANDS if not x.startswith("train")])
def test_every_number_of_the_other_commands_is_checked(capsys, command):
    main = importlib.import_module(f"nnx_fp8.scripts.{command.replace('-', '_')}").main
    parameters = inspect.getclosurevars(main).nonlocals["function"]
    parameters = inspect.signature(parameters).parameters
    needed = []
    for name, x in parameters.items():
        if x.default is x.empty:
            is_positional = typing.get_origin(x.annotation) is typing.Annotated
            needed += ["."] if is_positional else [flag(name), "."]
    for name, x in parameters.items():
        for value in bad_values(x.annotation):
            assert f"error: {flag(name)} " in refusal(
                capsys, command, *needed, f"{flag(name)}={value}"
            )


def test_a_limit_may_be_as_large_as_one_likes():
    limits = {"eval_every": HUGE, "stop_at": HUGE, "grad_clip": float("inf"), "seed": 2**32 - 1}
    flags = Flags(limits, {})
    flags.check()
    assert not flags.build(TrainConfig).is_due(5, HUGE)
