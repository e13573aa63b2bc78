"""One row of chat data as token ids, and which of them are trained on."""

import functools
from typing import Any

import numpy as np

from nnx_fp8.data.chat.template import ChatTemplate, Message, Span, common_length
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import corpus
from nnx_fp8.data.text.corpus import CHAT_FORMS
from nnx_fp8.data.text.tokenizer import Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
MAX_CHARACTERS, MAX_MESSAGES = 1 << 22, 1000
_MARGIN = 1024  # Characters before a place that could bear on the tokens after it.
_READ = ("messages", "prompt", "completion", "tools")


class RowEncoder:
    def __init__(self, tokenizer: Tokenizer, text_field: str = "text"):
        self._tokenizer, self._text_field = tokenizer, text_field

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def __call__(self, row: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and for each whether it is a target."""
        row = _without_nulls(row)
        if _characters([row.get(name) for name in {*_READ, self._text_field}]) > MAX_CHARACTERS:
            raise DataError(
                f"the row is over the limit of {MAX_CHARACTERS:,} characters. Split it."
            )
        prompt, completion = row.get("prompt"), row.get("completion")
        if "messages" in row:
            return self._conversation(row, [], _checked(row, "messages"))
        if isinstance(prompt, list) and isinstance(completion, list):
            return self._conversation(row, _checked(row, "prompt"), _checked(row, "completion"))
        if isinstance(prompt, str) and isinstance(completion, str):
            return self._continuation(prompt, completion)
        if self._text_field in row:  # Plain text among chats is all trained on.
            return self._continuation("", corpus.text_of(row, self._text_field))
        raise DataError(f"this row has the fields {list(row)[:20]}. {CHAT_FORMS}")

    def _conversation(
        self, row: dict[str, Any], given: list[Message], learned: list[Message]
    ) -> tuple[np.ndarray, np.ndarray]:
        turns = [i for i, m in enumerate(learned, len(given)) if m["role"] == "assistant"]
        variables = {"tools": row.get("tools")}
        text, spans = self._template.with_spans(given + learned, turns, **variables)
        # The template writes the start token itself, if the model has one.
        return _masked(self._tokenizer.bare_ids, text, spans)  # type: ignore[attr-defined]

    def _continuation(self, prompt: str, completion: str) -> tuple[np.ndarray, np.ndarray]:
        def encode(text: str) -> list[int]:
            return self._tokenizer.encode(text).tolist()

        text, eos_id = prompt + completion, self._tokenizer.eos_id
        ids, trained = _masked(encode, text, [(len(prompt), len(text))])
        if eos_id is None or ids[-1:].tolist() == [eos_id]:
            return ids, trained
        return np.append(ids, np.int32(eos_id)), np.append(trained, bool(completion))


def _masked(encode: Any, text: str, spans: list[Span]) -> tuple[np.ndarray, np.ndarray]:
    """The text is tokenized whole. A token that lies across the start of a span is trained on."""
    corpus.check_characters(text, "the row")
    ids = encode(text)
    before = _tokens_before(encode, text, ids, sorted({place for span in spans for place in span}))
    trained = np.zeros(len(ids), bool)
    for start, end in spans:
        trained[before[start] : before[end]] = True
    trained[:1] = False  # Nothing predicts the first token.
    return np.array(ids, np.int32), trained


def _tokens_before(encode: Any, text: str, ids: list[int], places: list[int]) -> dict[int, int]:
    """For each place in the text, how many of `ids` the text up to there gives by itself.

    Tokenizing all of that for each turn would take time by the square of the chat's length. So it
    starts a little before the last place that lay between two tokens.
    """
    counts, edge, at_edge = {len(text): len(ids)}, 0, 0
    for place in (place for place in places if place < len(text)):
        start = max(edge - _MARGIN, 0)
        own, known, skipped = encode(text[start:place]), 0, 0
        if start:
            lead = encode(text[start:edge])
            if own[: len(lead)] == lead:
                known, skipped = at_edge, len(lead)
            else:
                own = encode(text[:place])
        own = own[skipped:]
        counts[place] = known + common_length(ids[known : known + len(own)], own)
        if counts[place] == known + len(own):
            edge, at_edge = place, counts[place]
    return counts


def _checked(row: dict[str, Any], field: str) -> list[Message]:
    messages = row[field]
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise DataError(f"'{field}' is no list of messages. {CHAT_FORMS}")
    if len(messages) > MAX_MESSAGES:
        raise DataError(f"'{field}' is over the limit of {MAX_MESSAGES:,} messages. Split the row.")
    messages = list(map(_without_nulls, messages))
    for number, message in enumerate(messages, 1):
        if message.get("role") not in _ROLES:
            raise DataError(
                f"message {number} of '{field}' has the role {message.get('role')!r}, not one of "
                f"{', '.join(_ROLES)}. {CHAT_FORMS}"
            )
        if message.get("tool_calls"):
            message.setdefault("content", "")
        if _is_text_in_parts(message.get("content")):
            message["content"] = "".join(part["text"] for part in message["content"])
        if not isinstance(message.get("content"), str):
            raise DataError(
                f"message {number} of '{field}' has no text, or more than text, as its content. "
                + CHAT_FORMS
            )
    return messages


def _characters(values: list[Any]) -> int:
    """The length of all the strings in nested lists and objects. Any other value counts as one."""
    total = 0
    for value in values:  # The list grows on the way.
        total += len(value) if isinstance(value, str) else 1
        if isinstance(value, dict | list) and total <= MAX_CHARACTERS:
            values += [*value, *value.values()] if isinstance(value, dict) else value
    return total


def _is_text_in_parts(content: Any) -> bool:
    """Some APIs write a content as `[{"type": "text", "text": "..."}]`."""
    if not (isinstance(content, list) and content):
        return False
    return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A table gives every row the fields of all the others."""
    return {name: value for name, value in fields.items() if value is not None}
