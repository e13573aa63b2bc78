"""Reads the manual's commands, and runs them on small stand-ins for the models and the data."""

import re
import shlex
import shutil
from pathlib import Path

from chat_models import write_rows, write_tokenizer
from zoo import GPT2, LLAMA, random_model, replace

from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import export
from nnx_fp8.scripts import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A folder with a model's name is found before the hub is asked.
_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": LLAMA,
    "Qwen/Qwen3-8B": replace(LLAMA, qk_norm=True),
    "openai-community/gpt2": GPT2,
    "distilbert/distilgpt2": GPT2,
}
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def split(script):
    """The words of each command in some lines for a shell."""
    lines = re.split("\n|&&", script.replace("\\\n", ""))
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def commands(page):
    """The arguments of each `nnx-fp8` command or script in the page's `sh` blocks."""
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
    lines = split(blocks.replace("python scripts/train_gpt.py", "nnx-fp8 train-gpt"))
    others = [line for line in lines if line[0] != "nnx-fp8"]
    assert all(line[:2] == ["pip", "install"] or "pytest" in line for line in others), others
    return [line[1:] for line in lines if line[0] == "nnx-fp8"]


def write_stand_ins(page):
    """Writes the models and the data that the page names into the working directory."""
    for name, config in _MODELS.items():
        if name in page.read_text("utf-8"):
            tokenizer = load_tokenizer(str(write_tokenizer(Path("tokenizer"))))
            model = random_model(replace(config, vocab_size=260, context=128, layers=1))
            export(model, name, tokenizer=tokenizer)
    for name in ("book.txt", "wikitext2-valid.txt", "corpus/a.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(" ".join(str(n * n) for n in range(1000)))
    turns = [(("user", f"{n} + 1?"), ("assistant", str(n + 1))) for n in range(40)]
    chats = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns]
    write_rows(Path("chats.jsonl"), chats)
    Path("chatml.jinja").write_text(_CHATML)
    for folder in ("docs", "examples"):
        shutil.copytree(ROOT / folder, folder)


def run_shrunk(command):
    """Runs a command with later flags that make it small. Every flag of its own is still parsed."""
    name, *flags = ["book.txt" if word == "tinyshakespeare" else word for word in command]
    shrunk = {"sample": "--tokens 4", "eval-model": "--context 16"}.get(name, "")
    if name == "train-gpt":
        shrunk = f"--steps {6 if '--amend' in flags else 4} --warmup-steps 1 --eval-batches 1"
        shrunk += " --sample-tokens 0 --batch-size 8"
        if "--init-from" in flags:
            shrunk += " --context 128"
        else:
            shrunk += " --layers 1 --heads 2 --width 16 --hidden 32 --context 8"
    cli.main([name, *flags, *shrunk.split()])
