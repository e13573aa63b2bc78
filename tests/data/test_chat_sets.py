"""Whole sets of chats: their containers, named templates, mixes and epochs."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from chat_models import HABITS, write_rows, write_tokenizer

from nnx_fp8 import UserError, data
from nnx_fp8.data import versions
from nnx_fp8.data.chat.task import open_language_task
from nnx_fp8.data.images.task import ImageTask
from nnx_fp8.data.options import ImageOptions, TextOptions
from nnx_fp8.data.text import corpus
from nnx_fp8.models.hf.preprocessing import tokenizer_files
from nnx_fp8.scripts.common import launch
from nnx_fp8.scripts.common.command_line import _override
from nnx_fp8.scripts.common.flags import Flags
from nnx_fp8.training.config import OptimizerConfig, TrainConfig


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def tool_rows(written=lambda value: value):
    rows = []
    for number, name in enumerate(["city", "song"] * 5):
        function = {"name": "f", "arguments": written({name: f"Oslo {number}"})}
        answer = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
        tools = written([{"name": "f", "parameters": {name: {"type": "string"}}}])
        rows.append({"messages": [{"role": "user", "content": "é"}, answer], "tools": tools})
    return [*rows, chat("q", "a") | {"tools": None}]


def test_tool_rows_give_equal_batches_from_any_container(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_ROWS_CHUNK", 7)
    rows, texts = tool_rows(), tool_rows(json.dumps)
    write_rows(tmp_path / "a.jsonl", rows)
    write_rows(tmp_path / "texts.jsonl", texts)
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "wide.json").write_text(json.dumps(rows, indent=2, ensure_ascii=False), "utf-16")
    (tmp_path / "unnamed").write_text(json.dumps(rows, indent=2))
    typed = {
        field: pyarrow.array([json.dumps(row[field]) for row in rows], pyarrow.json_())
        for field in ("messages", "tools")
    }
    tables = {"a": pyarrow.Table.from_pylist(rows), "texts": pyarrow.Table.from_pylist(texts)}
    for name, table in (tables | {"typed": pyarrow.table(typed)}).items():
        pyarrow.parquet.write_table(table, tmp_path / f"{name}.parquet")
    paths, model = sorted(tmp_path.iterdir()), write_tokenizer(tmp_path / "model", "caller")

    first, *others = (data.load_chats(path, tokenizer=model) for path in paths)
    assert '[[<call>f {"city": "Oslo 0"}</call><end>]]' in first.summary()[-1]
    for path, chats in zip(paths[1:], others, strict=True):
        assert chats.fingerprint == first.fingerprint, path
        assert ("nulls were dropped" in "".join(chats.summary())) == (path.name == "a.parquet")
        np.testing.assert_equal(
            *(data.chat_batches(c.train, batch_size=10, seed=0)[0] for c in (first, chats))
        )


def test_each_epoch_of_batches_has_every_row_once_however_many_processes_read_it(tmp_path):
    answers = [f"{n:08}" for n in range(12)]  # Each fills a row.
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "?", "completion": x} for x in answers])
    chats = data.load_chats(path, tokenizer="byte", context=8, val_fraction=0)

    def two_epochs(seed, processes):
        parts = [
            data.chat_batches(chats.train, batch_size=4, seed=seed, shard=(i, processes))
            for i in range(processes)
        ]
        rows = [row for k in range(6) for part in parts for row in part[k]["targets"]]
        return [chats.tokenizer.decode(row) for row in rows]

    seen = two_epochs(0, 1)
    assert sorted(seen[:12]) == sorted(seen[12:]) == answers and seen[:12] != seen[12:]
    assert two_epochs(0, 2) == seen != two_epochs(1, 1)


def test_a_json_array_may_hold_plain_text_and_its_mistakes_are_placed(tmp_path):
    (path := tmp_path / "a.json").write_text('[{"text": "a"},\n {"text": ""}, {"text": "b"}]')
    assert bytes(data.load_text(path, tokenizer="byte", val_fraction=0).train) == b"a\n\nb"
    for content, message in [
        ('[{"text": "a"},\n{"text": 1}]', r"row 2 \(line 2\): 'text' is 1"),
        ('[{"text": "a"},\n{"text":\n}]', "line 3: not JSON"),
        ('[{"text": "a"}\n{"text": "b"}]', "line 2: found .*commas"),
        ('["a"]', "line 1: found .* of objects"),
    ]:
        path.write_text(content)
        with pytest.raises(UserError, match=message):
            data.load_text(path)


def with_named_templates(folder):
    (write_tokenizer(folder, "gemma") / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(HABITS["caller"])
    return data.load_tokenizer(data.load_tokenizer(folder).to_dict())  # As a run stores it.


def exported(tokenizer, folder):
    folder.mkdir()
    for name, content in tokenizer_files(tokenizer)[1].items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def test_rows_with_tools_take_the_tool_use_template_which_an_export_keeps(tmp_path):
    folder = exported(with_named_templates(tmp_path / "model"), tmp_path / "export")
    path = write_rows(tmp_path / "a.jsonl", tool_rows()[-2:])
    chats = data.load_chats(path, tokenizer=folder, val_fraction=0)
    texts = [chats.tokenizer.decode(chats.train.example(i)[0]) for i in range(2)]
    assert texts[0].startswith("<tool>") and "<start>model" in texts[1]


@pytest.mark.transformers
def test_transformers_finds_the_named_templates_of_an_export(tmp_path):
    import transformers

    folder = exported(with_named_templates(tmp_path / "model"), tmp_path / "export")
    before, after = map(transformers.AutoTokenizer.from_pretrained, (tmp_path / "model", folder))
    assert after.chat_template == before.chat_template and len(after.chat_template) == 2


def test_a_chat_is_held_out_whole_and_its_fingerprint_ignores_the_context(tmp_path):
    def load(thought, **more):
        rows = [chat(f"q{n}", f"<think>{thought}</think>a", "q", "b" * 99) for n in range(10)]
        path, model = tmp_path / "a.jsonl", write_tokenizer(tmp_path / "model", "thinker")
        return data.load_chats(write_rows(path, rows), tokenizer=model, **more)

    chats = load("x")
    assert (len(chats.train), len(chats.val), chats.context) == (18, 2, 256)
    assert all("q9" in chats.tokenizer.decode(chats.val.example(i)[0]) for i in range(2))
    [batch] = data.chat_eval_batches(chats.val, batch_size=4)
    assert batch["mask"].sum() == len("<think>x</think>a.") + len("<think></think>.") + 99
    assert load("x", context=8).fingerprint == chats.fingerprint != load("y").fingerprint


def test_the_fingerprint_follows_the_template_but_not_the_date_that_it_writes(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [chat("q", "a")])

    def load(start, context):
        model = write_tokenizer(tmp_path / "model", start + HABITS["caller"])
        return data.load_chats(path, tokenizer=model, context=context, val_fraction=0)

    now, later = (load("{{ strftime_now('%s%f') }}", context) for context in (64, 65))
    assert now.train.ids.tolist() != later.train.ids.tolist()
    assert now.fingerprint == later.fingerprint != load("", 64).fingerprint


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("model/chat_template.jinja", "<start>", "<start>#", "<s><start>#user\n\nq<end>"),
        ("model/tokenizer_config.json", '"bos_token": "<s>"', '"bos_token": "</s>"', "</s><start>"),
        ("a.jsonl", '"q"', '"why"', "<s><start>user\n\nwhy<end>"),
    ],
    ids=["template", "special token", "row"],
)
def test_cached_chats_are_tokenized_again_after_an_edit(tmp_path, file, old, new, expected):
    path = write_rows(tmp_path / "a.jsonl", [chat("q", "a")])
    model = write_tokenizer(tmp_path / "model")

    def text():
        chats = data.load_chats(path, tokenizer=model, context=64, val_fraction=0)
        return chats.tokenizer.decode(chats.train.example(0)[0])

    assert text().startswith("<s><start>user\n\nq<end>")
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    assert text().startswith(expected)


def test_a_stored_run_keeps_its_rows_and_its_prepared_data(tmp_path):
    rows = [chat(f"q{n}", "a", "q", "b") for n in range(10)]
    for row in rows:
        row["messages"][1]["weight"] = 0
    model = str(write_tokenizer(tmp_path / "model"))
    options = TextOptions(write_rows(tmp_path / "a.jsonl", rows), tokenizer=model)
    for version, trained in [(3, 36), (versions.CURRENT, 18), (2, 36)]:
        task = open_language_task(options, context=64, version=version)
        assert task.summary[1].startswith(f"  {trained} trained tokens")


def test_alpaca_rows_with_a_text_stay_text_in_a_stored_run(tmp_path):
    rows = [{"instruction": "q", "output": "a", "text": f"q a {n}"} for n in range(10)]
    options = TextOptions(write_rows(tmp_path / "a.jsonl", rows))
    assert "tokens" in open_language_task(options, context=4, version=3).fingerprint
    with pytest.raises(UserError, match="both a 'text' and a chat"):
        open_language_task(options, context=4)


def test_a_mix_of_chat_sets_has_its_shares_one_context_and_no_held_out_copy(tmp_path):
    few = [{"prompt": f"{n:0100}", "completion": "A"} for n in range(10)]
    many = [{"text": f"{n}" + "B" * 200} for n in range(30)]
    paths = write_rows(tmp_path / "a.jsonl", few), write_rows(tmp_path / "b.jsonl", few[-1:] + many)
    options = TextOptions(mix=[f"{paths[0]}=3", f"{paths[1]}=1"], tokenizer="byte")
    task = open_language_task(options, context=128, longest=512)
    assert task.context == 256 and "another set holds them out: 1." in "".join(task.summary)
    rows = [task.tokenizer.decode(row) for row in task.batches(400, seed=0)[0]["targets"]]
    assert [sum(letter in row for row in rows) for letter in "AB"] == [300, 100]
    assert not any("09A" in row for row in rows)
    assert sum(batch["mask"].sum() for batch in task.held_out(2)) == 1 + 3 * 201
    halves = [task.batches(8, seed=0, shard=(i, 2))[5]["inputs"] for i in range(2)]
    np.testing.assert_array_equal(np.concatenate(halves), task.batches(8, seed=0)[5]["inputs"])


def test_epochs_set_the_steps_for_chats_text_and_images(tmp_path):
    rows = [{"prompt": "?", "completion": f"{n:08}"} for n in range(20)]
    (tmp_path / "a.txt").write_text("".join(f"{n:04}" for n in range(42)))
    np.savez(tmp_path / "a.npz", x=np.arange(320, dtype=np.uint8).reshape(20, 4, 4), y=[0, 1] * 10)
    tasks = [
        open_language_task(TextOptions(path, val_fraction=0, tokenizer="byte"), context=8)
        for path in (write_rows(tmp_path / "a.jsonl", rows), tmp_path / "a.txt")
    ]
    for task in [*tasks, ImageTask(ImageOptions(tmp_path / "a.npz", None, 0), image_size=4)]:
        for epochs, steps in [(3, 15), (0.5, 3)]:
            flags = launch.fit_warmup(Flags({"epochs": epochs, "batch_size": 4}, {}))
            flags = launch.fit_epochs(flags, task)
            assert flags.build(TrainConfig).steps == steps
            assert flags.build(OptimizerConfig).warmup_steps == 1
    seen = [row.tobytes() for k in range(15) for row in tasks[0].batches(4, seed=0)[k]["targets"]]
    assert {seen.count(row) for row in seen} == {3}

    written = flags.to_yaml(task.options, None, ())
    assert "epochs: 0.5" in written and "\nsteps:" not in written
    assert _override({"steps": 9}, {"epochs": 2}, dict) == {"epochs": 2}
    assert _override({"epochs": 2}, {"steps": 9}, dict) == {"steps": 9}
    with pytest.raises(UserError, match="not both"):
        Flags({"epochs": 2, "steps": 9}, {}).check()


def test_the_benchmark_gives_the_rate_of_preparing():
    from nnx_fp8.scripts.benchmarking.chats import preparing

    [row] = preparing([(10, 4)])
    assert row["tokens_per_second"] == pytest.approx(4 * 32 * row["chats_per_second"])
