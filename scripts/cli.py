"""The `nnx-fp8` command, which runs each script in this folder as a subcommand.

It reads only the first word, imports that script alone, and hands it the other words to parse.
"""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from types import ModuleType

COMMANDS = {
    "prepare": "tokenize text ahead of training, on all cores",
    "train-gpt": "train a GPT on text, or resume that run",
    "train-vit": "train a vision transformer on images, or resume that run",
    "sample": "generate text, or chat, with a run or a Hugging Face model",
    "predict": "classify image files with a run or a Hugging Face model",
    "compare": "set runs side by side: their metrics, and the settings that differ",
    "eval-model": "score one model under several recipes",
    "plot-batch": "draw a grid of augmented training images",
    "plot-confusion": "draw a ViT's confusion matrix",
    "diagnose": "find the layers that FP8 hurts, and the flags that spare them",
    "export": "write a run as a Hugging Face folder",
    "benchmark": "time FP8 beside its baseline and its peers",
    "check-gpu": "run the GPU tests and the benchmark on a new GPU, within 10 minutes",
}

_EPILOG = """\
nnx-fp8 COMMAND --help shows a command's usual flags, with an example.
nnx-fp8 COMMAND --help-all lists every flag."""


def script_of(command: str) -> ModuleType:
    """Imports the module of a command such as "train-gpt". Each has a `main` and a `HELP`."""
    return importlib.import_module(f"nnx_fp8.scripts.{command.replace('-', '_')}")


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command that the first word of `argv` names, with the other words as its flags."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="nnx-fp8",
        description="FP8 training for Flax NNX.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--help-all", action="help", help=argparse.SUPPRESS)
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("nnx-fp8")
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    sys.argv[0] = f"nnx-fp8 {arguments[0]}"  # the name in the script's usage line
    script_of(command).main(arguments[1:])


if __name__ == "__main__":
    main()
