"""One row of chat data as token ids, and which of them are trained on."""

import functools
from typing import Any

import numpy as np

from nnx_fp8.data import corpus
from nnx_fp8.data.chat_template import ChatTemplate, Message, Span, common_length
from nnx_fp8.data.corpus import CHAT_FORMS
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.tokenizer import Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class RowEncoder:
    def __init__(self, tokenizer: Tokenizer, text_field: str = "text"):
        self._tokenizer, self._text_field = tokenizer, text_field

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def __call__(self, row: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and for each whether it is a target."""
        row = _without_nulls(row)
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

    def tokens_before(place: int) -> int:
        return len(ids) if place == len(text) else common_length(ids, encode(text[:place]))

    trained = np.zeros(len(ids), bool)
    for start, end in spans:
        trained[tokens_before(start) : tokens_before(end)] = True
    trained[:1] = False  # Nothing predicts the first token.
    return np.array(ids, np.int32), trained


def _checked(row: dict[str, Any], field: str) -> list[Message]:
    messages = row[field]
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise DataError(f"'{field}' is no list of messages. {CHAT_FORMS}")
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


def _is_text_in_parts(content: Any) -> bool:
    """Some APIs write a content as `[{"type": "text", "text": "..."}]`."""
    if not (isinstance(content, list) and content):
        return False
    return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A table gives every row the fields of all the others."""
    return {name: value for name, value in fields.items() if value is not None}
