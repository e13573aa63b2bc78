"""Times the preparing of chat data, as the chats grow in number and in turns.

This is the benchmark's `chats` suite. It runs `load_chats` on made-up files.
"""

import json
import os
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

from nnx_fp8.data import load_chats
from nnx_fp8.data.text.huggingface import HuggingFaceTokenizer
from nnx_fp8.scripts.benchmarking.measuring import Row

_WORDS = [f"w{number}" for number in range(1000)]
_WORDS_IN_A_TURN = 30
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def preparing(
    sizes: Sequence[tuple[int, int]] = ((1000, 20), (10_000, 20), (1000, 200)),
) -> Iterator[Row]:
    """Yields a row with the CPU time of an uncached `load_chats`, for each `(chats, turns)`.

    The tokenizer has one id for each word, so that nothing is downloaded.
    """
    tokens = ["?", "<user>", "<assistant>", "<end>", *_WORDS]
    vocab = {token: index for index, token in enumerate(tokens)}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "?"},
    }
    tokenizer = HuggingFaceTokenizer(json.dumps(definition), None, {"chat_template": _TEMPLATE})
    for count, turns in sizes:
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, NNX_FP8_CACHE=str(Path(folder, "cache"))),
        ):
            _write(path := Path(folder, "chats.jsonl"), count, turns)
            start = time.process_time()
            chats = load_chats(path, tokenizer=tokenizer)
            seconds = time.process_time() - start
            ids = len(chats.train.ids)
        yield {
            "workload": f"{count:,} chats of {turns} turns",
            "contender": "load_chats",
            "ms": 1e3 * seconds,
            "chats_per_second": count / seconds,
            "tokens_per_second": ids / seconds,
        }


def _write(path: Path, count: int, turns: int) -> None:
    """Writes a JSON Lines file of `count` chats, each with so many `turns` of random words."""
    draw, roles = random.Random(0), ["user", "assistant"] * (turns // 2)
    with path.open("w") as file:
        for _ in range(count):
            texts = (" ".join(draw.choices(_WORDS, k=_WORDS_IN_A_TURN)) for _ in roles)
            messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]
            file.write(json.dumps({"messages": messages}) + "\n")
