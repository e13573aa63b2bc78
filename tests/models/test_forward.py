"""The models' outputs against a float64 NumPy model that loops over heads, tokens and experts."""

import math

import numpy as np
import pytest
from flax import nnx
from zoo import GPT2, LLAMA, MOE, VIT, logits_of, random_batch, random_model, replace, weights_of

from nnx_fp8 import UserError
from nnx_fp8.models.variant import Variant

ACTIVATIONS = {
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


class Oracle:
    """Takes one sequence or image at a time, and notes what each block's router did."""

    def __init__(self, model):
        self.c = model.config
        self.w = {name: w.astype(np.float64) for name, w in weights_of(model).items()}
        self.routed = {}

    def gpt(self, ids):
        x = self.w["tokens.embedding"][ids]
        if self.c.positions == "learned":
            x = x + self.w["positions.embedding"][: len(ids)]
        head = self.w["tokens.embedding" if self.c.tie_head else "head.embedding"]
        return self.blocks(x, causal=True) @ head.T

    def vit(self, image):
        size, corners = self.c.patch_size, range(0, self.c.image_size, self.c.patch_size)
        patches = [image[y : y + size, x : x + size].ravel() for y in corners for x in corners]
        x = np.vstack([self.w["class_token"], self.linear("patches", np.array(patches))])
        return self.linear("head", self.blocks(x + self.w["positions"], causal=False)[0])

    def blocks(self, x, causal):
        for i in range(self.c.layers):
            at = f"transformer.blocks.{i}."
            x = x + self.attention(at + "attention.", self.norm(at + "norm", x), causal)
            mlp = self.mixture if self.c.experts else self.mlp
            x = x + mlp(at + "mlp.", self.norm(at + "mlp.norm", x))
        return self.norm("transformer.norm", x)

    def linear(self, name, x, expert=...):
        bias = self.w[name + ".bias"][expert] if name + ".bias" in self.w else 0
        return x @ self.w[name + ".kernel"][expert] + bias

    def norm(self, name, x):
        if self.c.norm == "layernorm":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + self.c.norm_epsilon)
        return x * self.w[name + ".scale"] + self.w.get(name + ".bias", 0)

    def attention(self, at, x, causal):
        groups = self.linear(at + "qkv", x).reshape(
            len(x), self.c.num_kv_heads, -1, self.c.head_size
        )
        outputs = []
        for *queries, k, v in groups.transpose(1, 2, 0, 3):
            for q in queries:
                scores = self.rotate(q) @ self.rotate(k).T / self.c.head_size**0.5
                if causal:
                    scores[np.triu_indices(len(x), 1)] = -np.inf
                outputs.append(softmax(scores) @ v)
        return self.linear(at + "out", np.hstack(outputs))

    def rotate(self, x):
        if getattr(self.c, "positions", None) != "rotary":
            return x
        half = x.shape[1] // 2
        angles = np.outer(np.arange(len(x)), self.c.rope_base ** (-np.arange(half) / half))
        turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag])

    def mlp(self, at, x, expert=...):
        h, activation = self.linear(at + "up", x, expert), ACTIVATIONS[self.c.activation]
        size = h.shape[-1] // 2
        h = activation(h[..., :size]) * h[..., size:] if self.c.gated else activation(h)
        return self.linear(at + "down", h, expert)

    def mixture(self, at, x):
        outputs = []
        for token in x:
            p = softmax(self.linear(at + "router", token))
            best = np.argsort(-p)[: self.c.experts_per_token]
            self.routed.setdefault(at, []).append((p, best))
            total = p[best].sum() if len(best) > 1 else 1
            outputs.append(sum(p[e] / total * self.mlp(at, token, e) for e in best))
        if not self.c.variant.shared_hidden:
            return np.array(outputs)
        gate = 1 / (1 + np.exp(-self.linear(at + "shared.router", x)))
        return np.array(outputs) + gate * self.mlp(at + "shared.mlp.", x)

    def balance_loss(self, mask):
        """A token after a row's last target with a weight is padding."""
        real = (np.cumsum(mask[..., ::-1], -1)[..., ::-1] > 0).ravel()
        per_block = [0.0] * (not self.routed)
        for tokens in self.routed.values():
            p, best = (np.array(column)[real] for column in zip(*tokens, strict=True))
            shares = np.bincount(best.ravel(), minlength=self.c.experts) / best.size
            per_block.append(self.c.experts * shares @ p.mean(0))
        return self.c.balance_weight * np.mean(per_block)


@nnx.jit
def run(model, inputs, batch):
    return model(inputs), model.loss(batch), model.score(batch)


@pytest.mark.parametrize(
    "config",
    [
        GPT2,
        replace(LLAMA, scan_layers=True, rope_base=50.0),
        replace(MOE, layers=2, scan_layers=True, balance_weight=0.5),
        replace(GPT2, layers=1, experts=3, experts_per_token=1),
        pytest.param(replace(MOE, variant=Variant(shared_hidden=40)), marks=pytest.mark.slow),
        VIT,
    ],
    ids=["gpt2", "llama", "moe", "switch", "shared expert", "vit"],
)
def test_logits_loss_and_score(config):
    model, batch = random_model(config), random_batch(config)
    oracle = Oracle(model)
    inputs, labels = batch.values()
    mask = np.resize([1, 0, 0.5], labels.shape)
    logits, loss, score = run(model, inputs, batch | {"mask": mask})

    expected = np.array([(oracle.vit if config is VIT else oracle.gpt)(x) for x in inputs])
    np.testing.assert_allclose(logits, expected, atol=3e-5)
    losses = -np.log(np.take_along_axis(softmax(expected), labels[..., None], -1))[..., 0]
    assert score["loss"] == pytest.approx((losses * mask).sum(), rel=1e-5)
    assert score["count"] == mask.sum()
    assert loss == pytest.approx(
        np.average(losses, weights=mask) + oracle.balance_loss(mask), rel=1e-5
    )
    if config is VIT:
        batch |= {"labels": expected.argmax(-1).astype(np.int32), "mask": mask}
        batch["labels"][0] = (batch["labels"][0] + 1) % config.classes
        assert run(model, inputs, batch)[2]["correct"] == mask[1:].sum()


def test_bfloat16_stays_near_float32():
    model = random_model(replace(LLAMA, dtype="bfloat16", scan_layers=True))
    ids = random_batch(LLAMA)["inputs"]
    logits, expected = logits_of(model, ids), np.array([Oracle(model).gpt(row) for row in ids])
    assert logits.dtype == np.float32
    assert 1e-4 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.03


@pytest.mark.parametrize("bad", [-1, GPT2.vocab_size])
def test_an_id_outside_the_vocabulary_is_not_silent(bad):
    model = random_model(GPT2)
    for name in ("inputs", "targets"):
        batch = {k: v.copy() for k, v in random_batch(GPT2).items()}
        batch[name][0, 0] = bad
        batch["mask"] = np.ones((4, 16))
        assert not np.isfinite(run(model, batch["inputs"], batch)[1])
    batch["mask"][0, 0] = 0
    assert np.isfinite(run(model, batch["inputs"], batch)[1])


def test_misshapen_input_is_refused():
    gpt, vit, batch = random_model(GPT2), random_model(VIT), random_batch(GPT2)
    with pytest.raises(UserError, match="1 to 16 tokens"):
        gpt(np.zeros((1, 17), np.int32))
    with pytest.raises(UserError, match=r"\[batch, tokens\]"):
        gpt(np.zeros(4, np.int32))
    with pytest.raises(UserError, match="'targets' must have shape"):
        run(gpt, batch["inputs"], batch | {"targets": batch["targets"][:, :1]})
    with pytest.raises(UserError, match=r"\[batch, 8, 8, 3\]"):
        vit(np.zeros((1, 3, 8, 8), np.float32))
    with pytest.raises(UserError, match="normalized floats"):
        vit(np.zeros((1, 8, 8, 3), np.uint8))
