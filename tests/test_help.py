"""Every command has a short --help with examples that parse, and a --help-all with every flag."""

import dataclasses
import inspect
import math
import re
import shlex
import subprocess

import pytest
from manual import PAGES, ROOT, split

from nnx_fp8.data.options import ImageOptions, TextOptions
from nnx_fp8.models.config import GPTConfig, ViTConfig
from nnx_fp8.recipes import RECIPES
from nnx_fp8.scripts import cli
from nnx_fp8.scripts.common import arguments, help_pages
from nnx_fp8.scripts.common.flags import Cluster, Flags, RunOptions
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

SHARED_GROUPS = RunOptions, TrainConfig, OptimizerConfig, Cluster, *RECIPES.values()
TRAINING_GROUPS = {
    "train-gpt": (TextOptions, GPTConfig, *SHARED_GROUPS),
    "train-vit": (ImageOptions, ViTConfig, *SHARED_GROUPS),
}
FUNCTIONS = {"diagnose": "diagnose_model", "export": "export_model"}
POSITIONAL = {"model", "images", "runs"}
EXAMPLES = [words for name in cli.COMMANDS for words in split(cli.script_of(name).HELP.examples)]


class Parsed(Exception):
    """Carries a command's flags out of it, before it does any work."""


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    monkeypatch.setattr("sys.argv", ["nnx-fp8"])
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def help_of(capsys):
    def help_of(line):
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main(line.split())
        return capsys.readouterr().out

    return help_of


@pytest.fixture
def parse(monkeypatch):
    """Gives the values that a command line reaches its command with, once they are checked."""
    check_numbers, check_flags = arguments.check_numbers, Flags.check

    def stop_command(given):
        check_numbers(given)
        raise Parsed(given)

    def stop_training(flags):
        check_flags(flags)
        raise Parsed(flags.given)

    monkeypatch.setattr(arguments, "check_numbers", stop_command)
    monkeypatch.setattr(Flags, "check", stop_training)

    def parse(words):
        with pytest.raises(Parsed) as parsed:
            cli.main(words)
        return parsed.value.args[0]

    return parse


def declared(command):
    """The flags that a command's function or dataclasses declare."""
    if command in TRAINING_GROUPS:
        names = {x.name for group in TRAINING_GROUPS[command] for x in dataclasses.fields(group)}
    else:
        function = FUNCTIONS.get(command, command.replace("-", "_"))
        names = set(inspect.signature(getattr(cli.script_of(command), function)).parameters)
    return {help_pages.flag(name) for name in names - POSITIONAL - {"variant"}}


def entries(text):
    """The flags that have an entry in a help. One that a sentence mentions is indented further."""
    alias = r"(?:--\w+ \[STR \[STR \.\.\.]], )?"
    return set(re.findall(rf"^. {alias}(--[\w-]+)", text, re.M))


def prose(text):
    """A help as one line, without the sides of its boxes."""
    return " ".join(text.replace("│", "").split())


@pytest.mark.parametrize("command", ["", *cli.COMMANDS])
def test_help_fits_on_two_screens_and_names_help_all(command, help_of, monkeypatch):
    def screen_lines(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        lines = help_of(f"{command} --help").splitlines()
        return sum(max(math.ceil(len(line) / columns), 1) for line in lines)

    assert screen_lines(200) <= screen_lines(100) <= screen_lines(80) <= 60
    assert "--help-all" in help_of(f"{command} -h")


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_all_has_every_flag_and_help_the_common_ones(command, help_of):
    flags, common = declared(command), cli.script_of(command).HELP.common
    everything = help_of(f"{command} --help-all")
    assert entries(everything) >= flags
    shown = entries(help_of(f"{command} --help")) & flags
    assert shown == ({help_pages.flag(name) for name in set(common) - POSITIONAL} or flags)


def test_help_all_works_without_a_command(help_of):
    assert help_of("--help-all") == help_of("--help")


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_shows_one_or_two_examples_of_its_own_command(command, help_of):
    commands = split(cli.script_of(command).HELP.examples)
    assert [words[:2] for words in commands] in ([["nnx-fp8", command]] * n for n in (1, 2))
    for asked in ("--help", "--help-all"):
        assert help_of(f"{command} {asked}").count(f"\nnnx-fp8 {command} ") == len(commands)


@pytest.mark.parametrize("words", EXAMPLES, ids=lambda words: words[1])
def test_an_example_parses(words, parse):
    given = {help_pages.flag(name) for name in parse(words[1:])}
    assert {word for word in words if word.startswith("--")} <= given


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_sentences_name_only_commands_and_flags_that_exist(page, parse):
    """The commands inside sentences are benchmarks. test_docs.py runs those in blocks."""
    text = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    for line in re.findall(r"`nnx-fp8 ([\w-]+ --[^`]*)`", text):
        if "--help" not in line:
            parse(shlex.split(line))
    flags = {flag for command in cli.COMMANDS for flag in declared(command)}
    flags |= {"--help", "--help-all", "--append-eod", "--strict"}  # with Megatron's and MkDocs's
    named = re.findall(r"[` ]--(?:no-)?([a-z][a-z-]*)\b(?!_)", text)
    assert {f"--{name}" for name in named} <= flags


def test_the_manuals_slurm_script_gives_each_process_its_place(parse):
    page = (ROOT / "docs/scaling-out.md").read_text("utf-8")
    script = re.search("```bash\n(.*?)```", page, re.S)[1].replace("exec nnx-fp8", "echo")
    slurm = """scontrol() { printf 'first\\nsecond\\n'; }
        srun() { SLURM_NTASKS=4 SLURM_PROCID=2 "${@:2}"; }\n"""
    given = parse(subprocess.check_output(["bash", "-c", slurm + script], text=True).split())
    assert (given["coordinator"], given["processes"], given["process_id"]) == ("first:29500", 4, 2)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("train-gpt --history-len 4", "history_len", 4),
        ("train-vit --no-bias", "bias", False),
        ("sample runs/gpt --dtype bfloat16", "dtype", "bfloat16"),
        ("benchmark --heaviest 2", "heaviest", 2),
    ],
)
def test_a_flag_that_help_leaves_out_still_parses(line, name, value, help_of, parse):
    assert help_pages.flag(name) not in entries(help_of(f"{line} --help"))
    assert parse(line.split())[name] == value


@pytest.mark.parametrize("asked", ["-h", "--help", "--help-all"])
@pytest.mark.parametrize(
    "line",
    [
        "train-gpt {} --steps 3",
        "train-gpt --steps {}",
        "train-vit --nope x {}",
        "sample x {} --top-k",
    ],
)
def test_help_answers_among_other_flags_even_wrong_ones(line, asked, help_of):
    assert help_of(line.format(asked)) == help_of(f"{line.split()[0]} {asked}")


def test_help_as_a_value_is_no_request(parse):
    assert parse(["sample", "runs/gpt", "--prompt=--help"])["prompt"] == "--help"
    assert parse(["sample", "--", "-h"])["model"] == "-h"


def test_help_has_the_first_sentence_of_a_text_and_help_all_the_whole(help_of):
    short, full = (prose(help_of(f"train-gpt {asked}")) for asked in ("--help", "--help-all"))
    first, second = "The number of training steps.", "A larger number continues a finished run"
    assert f"{first} (default: 2000)" in short and f"{first} {second}" in full


@pytest.mark.parametrize("command", TRAINING_GROUPS)
def test_help_shows_flags_and_no_python(command, help_of):
    full = prose(help_of(f"{command} --help-all"))
    assert "Without --head-dim" in full and "the `wandb` extra" in full
    assert ">>>" not in full and "Examples:" not in full


@pytest.mark.parametrize("line", ["train-gpt --stepz 3", "sample"])
def test_a_bad_command_line_points_to_help_all(line, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        cli.main(line.split())
    assert re.findall(r"--help\S*", capsys.readouterr().err) == ["--help-all"]
