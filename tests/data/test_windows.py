import itertools

import grain
import numpy as np
import pytest

from nnx_fp8 import UserError
from nnx_fp8.data import order, text_batches, text_eval_batches

TOKENS = np.arange(1003, dtype=np.uint16)  # A token is its own position.


@pytest.mark.parametrize("size", [1, 2, 3, 10, 257, 65_537])
def test_each_epoch_takes_every_example_once(size):
    epochs, examples = order.shuffled(np.arange(3 * size), size, seed=0)
    np.testing.assert_array_equal(epochs, np.arange(3).repeat(size))
    assert (np.sort(examples.reshape(3, size)) == np.arange(size)).all()


def test_the_order_is_well_mixed():
    first, second = order.shuffled(np.arange(20_000), 10_000, seed=0)[1].reshape(2, -1)
    reseeded = order.shuffled(np.arange(10_000), 10_000, seed=1)[1]
    for other in (np.arange(10_000), np.roll(first, 1), second, reseeded):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.04  # Four standard deviations.


def test_the_order_is_the_same_in_every_release():
    """A checkpoint stores only a position, so another order would change a resumed run."""
    batch = text_batches(TOKENS, context=10, batch_size=4, seed=0)[1_000_000]
    assert batch["inputs"][:, 0].tolist() == [692, 422, 682, 362]


def test_an_epoch_covers_the_text_evenly_and_the_next_is_offset():
    batches = text_batches(TOKENS, context=10, batch_size=99, seed=3)  # One epoch each.
    epochs = [np.sort(batches[k]["targets"], axis=None) for k in range(40)]
    assert all((np.diff(seen) == 1).all() for seen in epochs)
    assert all(a[0] != b[0] for a, b in itertools.pairwise(epochs))
    assert set(np.concatenate(epochs)) == set(TOKENS[1:])


@pytest.mark.parametrize("length", [9, 10, 16, 17, 1003])
def test_targets_follow_inputs(length):
    batch = text_batches(TOKENS[:length], context=8, batch_size=64, seed=0)[5]
    assert batch["inputs"].dtype == batch["targets"].dtype == np.int32
    np.testing.assert_array_equal(batch["inputs"], batch["inputs"][:, :1] + np.arange(8))
    np.testing.assert_array_equal(batch["targets"], batch["inputs"] + 1)


def test_a_resume_at_a_late_step_replays_no_batch(monkeypatch):
    first, batches = (text_batches(TOKENS, context=8, batch_size=4, seed=0) for _ in range(2))
    expected, asked, shuffled = first[1_000_000], [], order.shuffled
    monkeypatch.setattr(order, "shuffled", lambda p, *a: asked.extend(p) or shuffled(p, *a))
    iterator = iter(batches.to_iter_dataset(grain.ReadOptions(0, 0)))
    iterator.set_state({"next_index": 1_000_000})
    np.testing.assert_equal(next(iterator), expected)
    assert min(asked) == 4_000_000 and len(asked) < 1000


def test_text_batches_are_the_same_in_every_release_and_in_any_order():
    batches = text_batches(np.arange(1000), context=8, batch_size=4, seed=3, shard=(1, 2))
    starts = {k: batches[k]["inputs"][:, 0].tolist() for k in (64, 0, 10**6 + 5, 63, 65)}
    assert starts == {
        0: [809, 969],
        63: [579, 691],
        64: [219, 227],
        65: [11, 323],
        1000005: [909, 589],
    }


def test_a_corpus_of_a_trillion_tokens_needs_no_index():
    tokens = np.broadcast_to(np.uint8(7), 10**12)
    assert (text_batches(tokens, context=8, batch_size=4, seed=0)[10**10]["inputs"] == 7).all()


@pytest.mark.parametrize(("make", "more"), [(text_batches, {"seed": 1}), (text_eval_batches, {})])
def test_shards_make_up_the_global_batch(make, more):
    whole = make(TOKENS, context=8, batch_size=12, **more)[10]
    parts = [make(TOKENS, context=8, batch_size=12, shard=(i, 3), **more)[10] for i in range(3)]
    np.testing.assert_equal({key: np.concatenate([p[key] for p in parts]) for key in whole}, whole)


@pytest.mark.parametrize("length", [2, 8, 32, 33, 34, 1003])
def test_evaluation_scores_every_target_once(length):
    batches = text_eval_batches(TOKENS[:length], context=8, batch_size=4)
    stacked = {key: np.stack([batches[k][key] for k in range(len(batches))]) for key in batches[0]}
    scored = stacked["mask"] == 1
    assert scored[-1].any()
    np.testing.assert_array_equal(stacked["targets"][scored], TOKENS[1:length])
    np.testing.assert_array_equal(stacked["inputs"][scored], TOKENS[: length - 1])


def test_evaluation_can_be_limited():
    assert len(text_eval_batches(TOKENS, context=8, batch_size=4, max_batches=3)) == 3
    assert len(text_eval_batches(TOKENS, context=8, batch_size=4, max_batches=99)) == 32


def test_impossible_batches_name_their_flags():
    with pytest.raises(UserError, match=r"too short.*`context`"):
        text_batches(TOKENS[:8], context=8, batch_size=4, seed=0)
    with pytest.raises(UserError, match=r"too short.*`val_data`"):
        text_eval_batches(TOKENS[:1], context=8, batch_size=4)
    with pytest.raises(UserError, match=r"`batch_size`.*processes \(3\)"):
        text_batches(TOKENS, context=8, batch_size=4, seed=0, shard=(0, 3))
