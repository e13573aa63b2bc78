"""Turns one row of a chat file into the tokenized examples to train on.

It ties together `forms.py` (parsing), `lessons.py` (rendering) and `masks.py` (tokenizing), and
counts what the summary reports. `prepared.py` calls it for each row, and stores the result.
"""

import collections
import hashlib
from typing import Any, NamedTuple

from nnx_fp8.data import messages
from nnx_fp8.data.chat import forms, masks
from nnx_fp8.data.chat.lessons import Lesson, Teacher
from nnx_fp8.data.chat.masks import Example
from nnx_fp8.data.chat.template import ChatTemplate
from nnx_fp8.data.text.tables import TableRow
from nnx_fp8.data.text.tokenizer import Tokenizer

_UNWANTED = "Left out, with the label false or the weight 0"
_APART = "Answers with an example of their own, since the template cuts them from earlier turns"
_BEYOND = "Such answers left out, since they begin past the context"
_NULLS = "Rows with tools whose nulls were dropped, as Parquet's own filling"
_KEPT_NULLS = "Rows with a null among a call's arguments, which is trained on as written"


class Encoded(NamedTuple):
    """The examples of one row, with what identifies the row."""

    examples: list[Example]
    key: bytes
    """An 8-byte hash of the row's rendered text, which its copies share."""
    content: bytes
    """The parsed row, for the fingerprint. Like `key`, it does not depend on the context."""


class RowEncoder:
    """Tokenizes rows of chat data into examples, and keeps counts for the summary.

    Examples are cut just past `context`, unless `whole` is set. Either way, a chat gets no further
    examples for single answers once those begin past `context`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        text_field: str = "text",
        context: int | None = None,
        whole: bool = False,
    ):
        self._tokenizer, self._text_field, self._context = tokenizer, text_field, context
        self._most = None if whole or context is None else context + 1
        self._teachers: dict[bool, Teacher] = {}
        self._unused: set[str] = set()
        self._counts: collections.Counter[str] = collections.Counter()

    def __call__(self, row: dict[str, Any]) -> Encoded | None:
        """Returns a row's examples, or None if its label is false or its weight is 0."""
        written = row.as_written() if isinstance(row, TableRow) else row
        found, unread = forms.read(written, self._text_field)
        self._unused.update(f"'{field}'" for field in unread)
        if found is None:
            self._counts[_UNWANTED] += 1
            return None
        if isinstance(found, forms.Continuation):
            example = masks.continued(self._tokenizer, found.prompt, found.completion, self._most)
            return _encoded([example], found.prompt + found.completion, vars(found))
        if isinstance(row, TableRow):
            self._counts[_NULLS] += row.dropped_nulls_in("tools", "arguments")
        self._counts[_KEPT_NULLS] += _has_null_argument(found)

        with_tools = "tools" in found.variables
        if with_tools not in self._teachers:
            self._teachers[with_tools] = Teacher(ChatTemplate(self._tokenizer, with_tools))
        teacher = self._teachers[with_tools]
        whole, apart = teacher.lessons(found)
        examples = []
        for done, turn in enumerate(apart, 1):
            examples.append(example := self._example(teacher.lesson_for(found, turn)))
            self._counts[_APART] += 1
            if self._context is not None and not example.trained[: self._context + 1].any():
                self._counts[_BEYOND] += len(apart) - done
                break
        if whole.spans or not examples:
            examples.append(self._example(whole))
        # The fingerprint takes the messages, since the rendered text may hold today's date.
        said = [sorted(message.items()) for message in found.messages]
        return _encoded(examples, whole.text, (said, found.taught, found.variables))

    def notes(self) -> list[str]:
        """Returns the summary's lines on what was left out, split off or unused so far."""
        lines = [f"{what}: {count:,}." for what, count in self._counts.items() if count]
        if unused := self._unused.union(*(t.unused for t in self._teachers.values())):
            lines.append(f"Not used: {messages.some(sorted(unused), 20)}.")
        return lines

    def _example(self, lesson: Lesson) -> Example:
        # The template writes the start token itself, if the model has one.
        return masks.masked(self._tokenizer.bare_ids, *lesson, self._most)  # type: ignore[attr-defined]


def _has_null_argument(chat: forms.Conversation) -> bool:
    """Whether any tool call has an argument that is null.

    The summary counts these: a table may have filled the null in, and only the user can tell.
    """
    calls = (call for message in chat.messages for call in message.get("tool_calls", ()))
    arguments = (forms.function_of(call).get("arguments") for call in calls)
    return any(isinstance(given, dict) and None in given.values() for given in arguments)


def _encoded(examples: list[Example], text: str, taught: Any) -> Encoded:
    """Bundles a row's examples with a key made from `text`, and content made from `taught`."""
    key = hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8]
    return Encoded(examples, key, ascii(taught).encode())
