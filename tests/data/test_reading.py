"""Each set of a run keeps its place, and what it holds out, through changes of the mix."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from chat_models import write_rows

from nnx_fp8 import UserError
from nnx_fp8.data.chat.task import open_language_task
from nnx_fp8.data.images.task import ImageTask
from nnx_fp8.data.mixing import PERIOD, Turns, shares_of
from nnx_fp8.data.options import ImageOptions, TextOptions
from nnx_fp8.data.reading import Reading
from nnx_fp8.data.roster import Past

LETTERS = {"a": "abcdefgh", "b": "ijklmnop", "c": "qrstuvwx", "secret": "ABCDEFGH"}


def noise(name, length, seed=0):
    return "".join(np.random.default_rng(seed).choice(list(LETTERS[name]), length))


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, documents, as_chats=False):
    rows = [{"prompt": "?", "completion": x} if as_chats else {"text": x} for x in documents]
    write_rows(Path(f"{name}.jsonl"), rows)


def launch(mix, batch_size, earlier=None, step=0, context=16, eval_rows=None, **options):
    """The task of a run that goes on after `step`, by way of what a checkpoint stores."""
    earlier = earlier and Reading.from_dict(json.loads(json.dumps(earlier.reading.to_dict())))
    earlier = earlier and earlier.at(step)
    options = TextOptions(mix=mix.replace("=", ".jsonl=").split(), tokenizer="byte", **options)
    task = open_language_task(
        options, context=context, past=earlier and Past(earlier.members, True)
    )
    task.reading = task.fresh_reading(batch_size, 5, eval_rows or batch_size)
    if earlier:
        task.reading = task.reading.after(earlier, same_run=True)
    return task


def rows(task, steps):
    """Each step's rows as text, read by two processes."""
    size = task.reading.batch_size
    halves = [task.batches(size, seed=0, shard=(index, 2)) for index in range(2)]
    found = (row for k in steps for half in halves for row in half[k]["targets"])
    return [task.tokenizer.decode(row) for row in found]


def of(name, texts):
    return [text for text in texts if set(text) & set(LETTERS[name])]


def held_out(task, batch_size=4):
    parts = task.held_out_parts(batch_size).items()
    return {
        name: "".join(task.tokenizer.decode(x["targets"][x["mask"] > 0]) for x in part)
        for name, part in parts
    }


def test_turns_give_each_sets_rows_in_order_through_any_changes_of_weights():
    rng, read, given = np.random.default_rng(0), [0, 0, 0], [[], [], []]
    for weights in [(7, 2.7, 0.3), (1, 1, 0), (0, 0, 1), (0.001, 1, 2), (7, 2.7, 0.3)]:
        turns, count = Turns(shares_of(weights), read), int(rng.integers(PERIOD, 3 * PERIOD))
        sets, numbers = turns.of(np.arange(count))
        for index in range(3):
            given[index] += numbers[sets == index].tolist()
            assert (sets == index).mean() == pytest.approx(weights[index] / sum(weights), abs=1e-3)
        again = Turns(shares_of(weights), turns.read_after(77))
        np.testing.assert_array_equal(again.of(np.arange(-77, count - 77)), (sets, numbers))
        read = turns.read_after(count)
        assert given == [list(range(total)) for total in read]


def test_a_mix_reads_on_after_its_pattern_of_turns_has_repeated():
    for name in "ab":
        write(name, [noise(name, 300)])
    reading = launch("a=3 b=1", 1000).reading

    def rows_of(index, seed):
        return lambda numbers: {"rows": np.stack([np.full_like(numbers, index), numbers], axis=1)}

    batches = reading.batches(rows_of, 1000, (0, 1))
    sets, numbers = np.concatenate([batches[k]["rows"] for k in range(3 * PERIOD // 1000)]).T
    np.testing.assert_array_equal(numbers[sets == 0], np.arange(3 * PERIOD * 3 // 4))
    np.testing.assert_array_equal(numbers[sets == 1], np.arange(3 * PERIOD // 4))


@pytest.mark.parametrize("as_chats", [False, True], ids=["text", "chats"])
def test_no_row_is_repeated_or_skipped_as_sets_join_leave_and_return(as_chats):
    for name in "abc":
        write(name, [noise(name, 15, seed) for seed in range(150)], as_chats)
    task, step, seen = None, 0, []
    for mix, size in [("a=1", 4), ("a=1", 6), ("b=1 a=3", 8), ("b=1 c=2", 2), ("c=1 a=2 b=1", 4)]:
        task = launch(mix, size, task, step)
        seen += rows(task, range(step, step := step + 5))
    assert len(set(seen)) == len(seen) == 120
    assert task.options.mix == ("a.jsonl=2", "b.jsonl=1@1", "c.jsonl=1@2")
    for name, mix in {"a": "a=1 b=0", "b": "a=0 b=1", "c": "a=0 b=0 c=1"}.items():
        unbroken = rows(launch(mix, 120), [0])
        assert len(of(name, seen)) > 9 and of(name, seen) == unbroken[: len(of(name, seen))]


def test_images_and_their_augmentation_go_on_in_batches_of_another_size():
    pixels = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)
    np.savez("a.npz", x=pixels, y=[0, 1] * 20)
    task = ImageTask(ImageOptions("a.npz", augment="shift-flip"), image_size=8)
    whole = next(iter(task.batches(22, seed=3)))
    task.reading = task.fresh_reading(5, 3, 5).after(
        task.fresh_reading(4, 3, 4).at(3), same_run=True
    )
    iterator = iter(task.batches(5, seed=3))
    iterator.set_state({"next_index": 3})
    batches = list(itertools.islice(iterator, 2))
    for key, values in whole.items():
        np.testing.assert_array_equal(np.concatenate([x[key] for x in batches]), values[12:])


@pytest.mark.parametrize("as_chats", [False, True], ids=["text", "chats"])
def test_what_is_held_out_stays_so_as_sets_join_and_leave(as_chats):
    """The last tenth of each is held out. b trains on a's, c on b's, and a on half of c's."""
    own = {name: [noise(name, 15, seed) for seed in range(20)] for name in "abc"}
    secret = [noise("secret", 15, seed) for seed in range(3)]
    for name, first, last in [("a", 2, 0), ("b", 0, 1), ("c", 1, 2)]:
        write(name, [secret[first], *own[name][:18], secret[last]], as_chats)

    def trained_on(task, step):
        seen = "".join(rows(task, range(step, step + 2)))
        return [any(x[i : i + 7] in seen for i in range(8)) for x in secret]

    first = launch("a=1 b=1", 100)
    assert trained_on(first, 0) == [False, False, True]
    second = launch("b=1 c=1", 100, first, 2)
    assert trained_on(second, 2) == [False, False, False]
    assert [x.trained for x in second.members[:2]] == [x.trained for x in first.members]
    scored = held_out(second)
    assert scored.items() > held_out(first).items()
    assert own["c"][17] in scored["c.jsonl"] and not of("secret", [scored["c.jsonl"]])
    assert "Not scored, since an earlier" in "".join(second.summary)
    again = open_language_task(second.options, context=16)  # As eval-model opens it.
    assert again.fingerprint == second.fingerprint and held_out(again) == scored


@pytest.mark.parametrize("as_chats", [False, True], ids=["text", "chats"])
def test_a_part_of_an_earlier_set_joins_and_is_not_scored(as_chats):
    documents = [noise("a", 15, seed) for seed in range(100)]
    write("a", documents, as_chats)
    write("best", documents[:80], as_chats)
    task = launch("a=1 best=1", 4, launch("a=1", 4), 3)
    assert list(held_out(task)) == ["a.jsonl"] and task.largest_id() == ord("h")


def test_each_set_is_scored_on_the_same_rows_whatever_the_weights_and_the_batch():
    for name in "ab":
        write(name, [noise(name, 3000)])
    first = launch("a=2 b=1", 4, eval_batches=3)
    scored = held_out(first)
    assert [len(text) for text in scored.values()] == [8 * 16, 4 * 16]
    assert held_out(launch("a=1 b=9", 6, first, 2, eval_batches=3), 3) == scored
    assert len(held_out(launch("a=2 b=1", 4, first, 2, eval_batches=6))["b.jsonl"]) == 8 * 16


def test_a_dropped_set_must_still_be_there_and_keeps_its_name_where_it_moves(tmp_path):
    for name in "ab":
        write(name, [noise(name, 300)])
    first = launch("a=1 b=1", 4)
    (tmp_path / "b.jsonl").rename("moved.jsonl")
    with pytest.raises(UserError, match=r"has read .*b\.jsonl.* with a weight of 0"):
        launch("a=1", 4, first, 2)
    assert launch("moved=0 a=1", 4, first, 2).reading.shares == "a.jsonl=1 b.jsonl=0"


def test_sets_are_named_by_the_shortest_ends_of_their_paths(tmp_path):
    paths = ["web/x.txt", "en/train.txt", "de/train.txt", "a b:c.txt"]
    for seed, path in enumerate(paths):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(noise("a", 300, seed))
    mix = [f"{path}=1" for path in ["web/*.txt", *paths[1:], "web/?.txt"]]
    names = [x.name for x in open_language_task(TextOptions(mix=mix), context=8).members]
    assert names == ["web-1", "en/train.txt", "de/train.txt", "a_b_c.txt", "web-2"]
    assert open_language_task(TextOptions(mix=mix[:2]), context=8).members[0].name == "web"


@pytest.mark.parametrize("mix", [["a=0"], ["a=1e999", "b=1"], ["a=1@"], ["a=nan"]])
def test_weights_that_give_no_shares_are_refused(mix):
    with pytest.raises(UserError, match="`mix`"):
        TextOptions(mix=mix)
