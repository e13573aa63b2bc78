"""Chat rows: their ids, which of those are trained on, and how they are packed."""

import itertools
import random
import re
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from chat_models import CHAT, TEMPLATES, write_rows, write_tokenizer

from nnx_fp8 import UserError
from nnx_fp8.data import load_text, load_tokenizer
from nnx_fp8.data.chat import masks
from nnx_fp8.data.chat.rows import RowEncoder
from nnx_fp8.data.chat.task import ChatTask, open_language_task
from nnx_fp8.data.options import TextOptions

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def trained_texts(tokenizer, row):
    [(ids, trained)] = RowEncoder(tokenizer)(row).examples
    runs = itertools.groupby(zip(ids, trained, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([i for i, _ in run]) for is_trained, run in runs if is_trained]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen", ["Aye <end>", "<think></think>é<end>"]),
        ("llama3", ["Aye<end>", "é<end>"]),
        ("gemma", ["Aye<end>", "é<end>"]),
        ("tagged", ["Aye ", "é"]),
    ],
)
def test_the_assistants_turns_are_trained_on_through_their_end(tmp_path, template, expected):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, template))
    assert trained_texts(tokenizer, {"messages": CHAT}) == expected
    assert trained_texts(tokenizer, {"prompt": CHAT[:3], "completion": CHAT[3:]}) == expected[1:]


def test_a_long_chat_is_masked_as_by_whole_prefixes_in_time_that_grows_with_its_length():
    draw, read = random.Random(0), []

    def encode(text):  # A token is a word with the space before it, and one opens the text.
        read.append(len(text))
        return [0, *(zlib.crc32(word.encode()) >> 2 for word in re.findall(r" ?\w+| ", text))]

    text = "".join(draw.choices("ab ", k=60_000))
    places = sorted(draw.sample(range(len(text)), 100))
    ids, trained = masks.masked(encode, text, list(zip(places[::2], places[1::2], strict=True)))
    assert sum(read) < 10 * len(text)
    expected = np.zeros(len(ids), bool)
    for number, place in enumerate(places):
        own = encode(text[:place])
        expected[len(own) - (own[-1] != ids[len(own) - 1]) :] = number % 2 == 0
    np.testing.assert_array_equal(trained, expected)


def test_a_tool_call_and_a_string_completion_are_trained_on(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, "qwen"))
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "<é>"}]}
    rows = [CHAT[0], call, {"role": "tool", "content": "7"}]
    assert trained_texts(tokenizer, {"messages": rows}) == ['{"name": "<é>"}<end>']
    [(ids, trained)] = RowEncoder(tokenizer)({"prompt": "<s>a", "completion": "b"}).examples
    assert (ids.tolist(), trained.tolist()) == ([256, 97, 98, 257], [False, False, True, True])


@pytest.mark.transformers
@pytest.mark.parametrize("template", [*TEMPLATES, SMOL])
def test_ids_are_those_of_transformers(tmp_path, template):
    import transformers

    name = SMOL if template == SMOL else write_tokenizer(tmp_path, template)
    ours, theirs = load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    tags = template == "tagged"
    expected = theirs.apply_chat_template(CHAT, return_dict=True, return_assistant_tokens_mask=tags)
    [(ids, trained)] = RowEncoder(ours)({"messages": CHAT}).examples
    assert ids.tolist() == expected["input_ids"]
    if tags:
        assert trained.tolist() == expected["assistant_masks"]
    if template == SMOL:
        assert trained_texts(ours, {"messages": CHAT}) == ["Aye <|im_end|>", "é<|im_end|>"]


def open_chats(path, template="gemma", context=24, **options):
    tokenizer = str(write_tokenizer(path.parent / "model", template))
    return open_language_task(
        TextOptions(data=path, tokenizer=tokenizer, **options), context=context
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": "Hi"}, "'messages' is no list of messages"),
        ({"messages": [{"from": "Ann", "value": "Hi"}]}, "message 1 .* role 'ann'"),
        ({"messages": [CHAT[0], {"role": "assistant"}]}, "message 2 .* no text"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "more than text"),
        ({"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{}]}]}, "names no function"),
        ({"messages": CHAT[1:]}, "Roles must alternate"),
        ({"prompt": "a", "completion": CHAT}, "both strings or both such lists"),
        ({"messages": [{"role": "user", "content": "\ud83e"}]}, "surrogate"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, row, message):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}, row])
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{message}"):
        open_chats(path)


@pytest.mark.parametrize("template", ["{{ messages.append(1) }}", "{{ ''.__class__.__mro__[1] }}"])
def test_a_template_stays_in_its_sandbox(tmp_path, template):
    with pytest.raises(UserError, match="unsafe"):
        open_chats(write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}]), template)


def test_examples_are_packed_whole_and_those_cut_or_idle_are_counted(tmp_path):
    rows = [{"prompt": "p" * (1 + i % 7), "completion": chr(65 + i) * 3} for i in range(20)]
    odd = [{"prompt": "p" * 30, "completion": "x"}, {"prompt": "p", "completion": "y" * 30}]
    task = open_chats(write_rows(tmp_path / "a.jsonl", odd + rows))
    summary = "\n".join(task.summary)
    assert isinstance(task, ChatTask) and "20 examples to train on and 2 held out" in summary
    assert "context of 24: 2." in summary and "nothing to learn: 1." in summary
    assert f"<s>p[[{'y' * 23}]]" in summary

    count = int(summary.partition(" packed rows")[0].rpartition(" ")[2])
    epoch, seen = task.batches(count, seed=1)[0], []
    assert count <= 8 and task.microbatch_weight(epoch) == 18 * 4 + 23
    for row in range(count):
        starts = np.flatnonzero(epoch["positions"][row] == 0)[1:]
        for inputs, targets, mask in zip(
            *(np.split(epoch[name][row], starts) for name in ("inputs", "targets", "mask")),
            strict=True,
        ):
            np.testing.assert_array_equal(inputs[1:], targets[:-1])
            seen += [task.tokenizer.decode(targets[mask > 0])] if mask.any() else []
    assert sorted(seen) == [*(row["completion"] + "</s>" for row in rows[:18]), "y" * 23]
    assert task.held_out(4)[0]["mask"].sum() == 2 * 4

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(odd + rows), tmp_path / "b.parquet")
    assert open_chats(tmp_path / "b.parquet").fingerprint == task.fingerprint


def test_the_context_grows_to_hold_every_answer_or_else_the_chats_are_refused(tmp_path):
    rows = [{"prompt": f"{i:02}", "completion": "a" * (10 + 10 * i)} for i in range(20)]
    options = TextOptions(
        data=write_rows(tmp_path / "a.jsonl", rows),
        tokenizer=str(write_tokenizer(tmp_path / "model")),
        val_fraction=0,
    )
    for context, longest, fitted in [(64, 1024, 256), (64, 203, 203), (300, 1024, 300)]:
        task = open_language_task(options, context=context, longest=longest)
        assert task.context == task.batches(1, seed=0)[0]["inputs"].shape[1] == fitted
        assert f"{sum(len(row['completion']) + 1 for row in rows):,} trained" in task.summary[1]
    with pytest.raises(UserError, match=r"1 of the 20 chats .* over 202 .* needs 203.*`context`"):
        open_language_task(options, context=64, longest=202)


def test_special_tokens_come_from_all_of_a_models_files(tmp_path):
    tokenizer = load_tokenizer(load_tokenizer(write_tokenizer(tmp_path / "model")).to_dict())
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.stop_ids) == (256, 257, (257, 259))
    assert tokenizer.encode("<end>").tolist() == tokenizer.encode("<s><end>").tolist() == [256, 259]
    (tmp_path / "a.txt").write_text("<s>a")
    write_rows(tmp_path / "b.jsonl", [{"text": "<s>a"}])
    for name in ("a.txt", "b.jsonl"):
        text = load_text(tmp_path / name, tokenizer=tokenizer, val_fraction=0)
        assert text.train.tolist() == [256, 97]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_rows_with_a_text_and_a_chat_are_refused_until_one_is_chosen(tmp_path, name):
    rows = [{"text": "a title", "messages": CHAT}] * 10
    write_rows(tmp_path / "a.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"both a 'text' and a chat.*`text_field`"):
        open_chats(tmp_path / name)
    assert not isinstance(open_chats(tmp_path / name, text_field="text"), ChatTask)
    chats = open_chats(tmp_path / name, context=64, text_field="messages")
    assert "[[Aye<end>]]" in "".join(chats.summary)


def test_a_content_may_come_in_parts(tmp_path):
    answer = {"role": "assistant", "content": [{"type": "text", "text": t} for t in ("A", "ye")]}
    tokenizer = load_tokenizer(write_tokenizer(tmp_path))
    assert trained_texts(tokenizer, {"messages": [CHAT[0], answer]}) == ["Aye<end>"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"question": "a", "answer": "b"}', "A chat row is"),
        ("a.csv", "prompt,completion\na,b", "Convert it to JSON Lines"),
        ("a.json", '[\n {"prompt": "a", "completion": "b"}\n', "line 3: found the end of the file"),
        ("a.json", '[{"prompt": "a", "completion": "b"}]\n[]', "line 2: more follows the array"),
        ("a.jsonl", '{"prompt": "a", "completion": "b"}', "leaves no held-out examples"),
    ],
)
def test_chats_that_cannot_be_trained_on_get_their_own_remedy(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        open_chats(tmp_path / name).held_out(1)
