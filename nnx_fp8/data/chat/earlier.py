"""Reads chat rows as data versions 1 to 3 did, so that the runs that began then can resume.

`prepared.py` uses it in place of `rows.py` below `versions.HEEDS_ROWS`. It does not check that the
template writes every part of a row, and it ignores weights and labels.
"""

import functools
from typing import Any

from nnx_fp8.data.chat import masks
from nnx_fp8.data.chat.forms import MAX_MESSAGES, ROLES, check_size, without_nulls
from nnx_fp8.data.chat.template import ChatTemplate, Message
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import corpus
from nnx_fp8.data.text.corpus import CHAT_FORMS
from nnx_fp8.data.text.tokenizer import Tokenizer

_MARGIN = 1024


class EarlierEncoder:
    """Tokenizes a row into one example, from its messages and tools as they stand."""

    def __init__(self, tokenizer: Tokenizer, text_field: str):
        self._tokenizer, self._text_field = tokenizer, text_field

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def __call__(self, row: dict[str, Any]) -> masks.Example:
        row = without_nulls(row)
        read = {"messages", "prompt", "completion", "tools", self._text_field}
        check_size([row.get(name) for name in read])
        prompt, completion = row.get("prompt"), row.get("completion")
        if "messages" in row:
            return self._conversation(row, [], _checked(row, "messages"))
        if isinstance(prompt, list) and isinstance(completion, list):
            return self._conversation(row, _checked(row, "prompt"), _checked(row, "completion"))
        if not (isinstance(prompt, str) and isinstance(completion, str)):
            if self._text_field not in row:
                raise DataError(f"this row has the fields {list(row)[:20]}. {CHAT_FORMS}")
            prompt, completion = "", corpus.text_of(row, self._text_field)
        return masks.continued(self._tokenizer, prompt, completion, margin=_MARGIN)

    def _conversation(
        self, row: dict[str, Any], given: list[Message], learned: list[Message]
    ) -> masks.Example:
        """Tokenizes `given` and then `learned`, and trains on the answers in the latter."""
        template, messages, variables = self._template, given + learned, {"tools": row.get("tools")}
        turns = [i for i, m in enumerate(learned, len(given)) if m["role"] == "assistant"]
        text = template.render(messages, False, **variables)
        spans = [template.span(messages, turn, text, variables) for turn in turns]
        if template.has_tags and spans:
            tagged = template.tagged_spans(messages, variables)
            spans = [(start, end) for start, end in tagged if end > spans[0][0]]
        return masks.masked(self._tokenizer.bare_ids, text, spans, margin=_MARGIN)  # type: ignore[attr-defined]


def _checked(row: dict[str, Any], field: str) -> list[Message]:
    """Returns the messages in a row's `field`, each with a string as its content.

    The run began on this data, so a row that fails here has been changed since.
    """
    try:
        messages = list(map(without_nulls, row[field]))
        for message in messages:
            if message.get("tool_calls"):
                message.setdefault("content", "")
            if isinstance(message["content"], list):
                message["content"] = "".join(part["text"] for part in message["content"])
        if 0 < len(messages) <= MAX_MESSAGES and all(m["role"] in ROLES for m in messages):
            return messages
    except (AttributeError, KeyError, TypeError):
        pass
    raise DataError(f"'{field}' is no list of messages. {CHAT_FORMS}")
