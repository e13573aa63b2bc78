"""Renders a conversation into lessons: texts, each with the spans of it that are trained on.

This is the second step of `rows.py`. A template may silently drop a system message, a tool call or
reasoning, so `tracing.py` checks what it writes. Any such part that it drops is refused, or if it
is the reasoning of an earlier answer, gets a lesson in which that answer comes last.
"""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nnx_fp8.data.chat.forms import Conversation, with_function
from nnx_fp8.data.chat.habits import QUESTION, Habits
from nnx_fp8.data.chat.template import ChatTemplate, Message, Span, common_length
from nnx_fp8.data.chat.tracing import Part, Trace
from nnx_fp8.data.messages import DataError

_TRACED = {"role", "content", "reasoning_content", "tool_calls"}
_OTHER_TEMPLATE = "or use a chat template that writes it"
_REMEDIES = {
    "content": "Move the text into a message that it does write, remove it",
    "reasoning": "Remove the reasoning",
    "tool_calls": "Write the calls into the content, remove such rows",
}


class Lesson(NamedTuple):
    """A rendered conversation, and the parts of it that are trained on."""

    text: str
    spans: list[Span]
    """The `(start, end)` character ranges of the text that are trained on."""


class _Frame(NamedTuple):
    """What a template writes around an answer."""

    header: str
    """What the prompt for an answer ends with."""
    opening: str
    """What the model writes before the answer's first part."""
    closing: str
    """What follows the answer's last part, such as the end-of-turn token."""


class Teacher:
    """Renders conversations under one template, and finds the spans to train on."""

    def __init__(self, template: ChatTemplate):
        self._template, self._habits = template, Habits(template)
        self._read: set[str] = set()
        self.unused: set[str] = set()
        """Describes the parts met so far that the template ignores harmlessly, for the summary."""
        self._last_variables: dict[str, Any] | None = None

    def lessons(self, chat: Conversation) -> tuple[Lesson, list[int]]:
        """Returns the lesson of the whole conversation, and the answers that it cannot train on.

        Those are the indices of the answers that the template shows only in part. Templates cut the
        reasoning of earlier turns, as is right for the answers after them. So each such answer
        needs a lesson of its own, from `lesson_for`.
        """
        if unread := chat.variables.keys() - self._template.variables:
            raise _unused_variable(min(unread))
        lesson, dropped = self._lesson(chat, len(chat.messages), chat.taught)
        self._check_the_rest(chat, lesson.text, {part.kind for part in dropped})
        return lesson, sorted({part.turn for part in dropped})

    def lesson_for(self, chat: Conversation, turn: int) -> Lesson:
        """Returns a lesson that ends with message `turn`, and trains on that answer alone."""
        lesson, dropped = self._lesson(chat, turn + 1, [turn])
        if dropped:
            raise _refusal(chat, dropped[0])
        return lesson

    def _lesson(self, chat: Conversation, end: int, turns: list[int]) -> tuple[Lesson, list[Part]]:
        """Renders the first `end` messages, to train on those `turns` that the text shows whole.

        Returns the lesson, and the parts that the template dropped from the other `turns`.
        """
        messages, variables = self._spelled(chat.messages[:end]), chat.variables
        text = self._template.render(messages, **variables)
        trace, taught = Trace(self._template, messages, variables), set(chat.taught)
        for part in trace.dropped:
            if part.turn not in taught:
                if part.kind != "reasoning":
                    raise _refusal(chat, part)
                self.unused.add("the reasoning of answers that are only context")
        incomplete = {part.turn for part in trace.dropped} & set(turns)
        shown = [turn for turn in turns if turn not in incomplete]
        spans = self._spans(messages, shown, text, trace, variables)
        if self._template.has_tags and spans:
            spans = _overlapping(self._template.tagged_spans(messages, variables), spans)
            for turn in shown if trace.text == text else ():
                if not all(_is_within(place, spans) for place in trace.places[turn]):
                    raise DataError(
                        "the {% generation %} tags of the chat template leave out some of message "
                        f"{turn + 1}, so that would not be learned. Put them around all of it."
                    )
        return Lesson(text, spans), [part for part in trace.dropped if part.turn in incomplete]

    def _spelled(self, messages: Sequence[Message]) -> list[Message]:
        """Rewrites the messages into the form that the template reads."""
        return [self._habits.spelled(m, i == len(messages)) for i, m in enumerate(messages, 1)]

    def _spans(
        self, messages: list[Message], turns: list[int], text: str, trace: Trace, variables: Any
    ) -> list[Span]:
        """Returns each turn's span in `text`, from after its header through its closing token."""
        if trace.text == text:
            with contextlib.suppress(DataError):
                return list(self._traced_spans(messages, turns, trace, variables))
        # The marks changed the text, or the template cannot render an answer by itself. So the
        # conversation is rendered again for each turn, which is slower.
        return [self._template.span(messages, turn, text, variables) for turn in turns]

    def _traced_spans(
        self, messages: list[Message], turns: list[int], trace: Trace, variables: Any
    ) -> Iterator[Span]:
        """Yields each turn's span, by widening its traced parts to take in the answer's frame."""
        text, edges = trace.text, sorted([0, *itertools.chain(*trace.places.values())])
        for turn in turns:
            header, opening, closing = self._frame(messages[turn], variables)
            first, last = min(trace.places[turn]), max(trace.places[turn])
            previous = edges[max(bisect.bisect_left(edges, first) - 1, 0)]
            if header and (at := text.rfind(header, previous, first)) >= 0:
                first = at + len(header)
            elif text.endswith(opening, previous, first):
                first -= len(opening)
            # A conversation's last turn may be closed with more than the others are.
            closed = common_length(closing, text[last : last + len(closing)])
            yield first, last + len(closing[:closed].rstrip())

    def _frame(self, answer: Message, variables: dict[str, Any]) -> _Frame:
        """Returns what the template writes around an answer.

        Answers of plain text share a cached frame. Any other is rendered by itself to find its own.
        """
        if variables != self._last_variables:
            self._prompt = self._template.render([QUESTION], True, **variables)
            unprompted = self._template.render([QUESTION], **variables)
            self._header = self._prompt[common_length(self._prompt, unprompted) :]
            self._bare = self._own_frame({"role": "assistant", "content": "b"}, variables)
            self._last_variables = variables
        content = answer["content"]
        is_bare = len(answer) == 2 and content == content.strip() and "think>" not in content
        return self._bare if is_bare else self._own_frame(answer, variables)

    def _own_frame(self, answer: Message, variables: dict[str, Any]) -> _Frame:
        """Finds an answer's frame, by tracing it as the reply to a one-letter question."""
        trace = Trace(self._template, [QUESTION, answer], variables)
        if not (places := trace.places[1]):
            raise DataError("the chat template does not write this answer by itself.")
        opening = trace.text[common_length(self._prompt, trace.text) : min(places)]
        return _Frame(self._header, opening, trace.text[max(places) :])

    def _check_the_rest(self, chat: Conversation, text: str, dropped: set[str]) -> None:
        """Checks the parts that a trace cannot mark, by rendering without each and comparing.

        Tools, documents and calls' arguments that change nothing are refused. Other fields of
        messages that change nothing are added to `unused`.
        """

        def is_same(messages: list[Message], variables: dict[str, Any]) -> bool:
            with contextlib.suppress(DataError):
                return self._template.render(self._spelled(messages), **variables) == text
            return False

        # Other variables are not checked: one at its default value changes nothing, and is fine.
        for name in ("tools", "documents"):
            if name in chat.variables and is_same(chat.messages, chat.variables | {name: None}):
                raise _unused_variable(name)
        # Calls that are dropped whole get a better message from `lesson_for`.
        has_calls = "tool_calls" not in dropped and any("tool_calls" in m for m in chat.messages)
        if has_calls and is_same(list(map(_with_other_arguments, chat.messages)), chat.variables):
            raise DataError(
                "the chat template does not write the 'arguments' of calls. "
                f"{_REMEDIES['tool_calls']}, {_OTHER_TEMPLATE}."
            )
        for field in {field for m in chat.messages for field in m} - _TRACED - self._read:
            if (name := f"'{field}' of messages") not in self.unused:
                rest = [{k: v for k, v in m.items() if k != field} for m in chat.messages]
                if is_same(rest, chat.variables):
                    self.unused.add(name)
                else:
                    self._read.add(field)


def _with_other_arguments(message: Message) -> Message:
    """Returns a message with dummy arguments in its calls, to see if a template writes those."""
    calls = [with_function(c, arguments={"\0": ""}) for c in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _unused_variable(name: str) -> DataError:
    """Returns the error for a row's variable, such as `tools`, that the template ignores."""
    return DataError(
        f"the chat template does not use '{name}', so the model would learn the answers without "
        f"it. Remove it from the row, {_OTHER_TEMPLATE}."
    )


def _refusal(chat: Conversation, part: Part) -> DataError:
    """Returns the error for a part of a message that the template does not write."""
    what = "'tool_calls'" if part.kind == "tool_calls" else f"the {part.kind}"
    return DataError(
        f"the chat template does not write {what} of message {part.turn + 1} "
        f"({chat.messages[part.turn]['role']}), so the model would never see it. "
        f"{_REMEDIES[part.kind]}, {_OTHER_TEMPLATE}."
    )


def _overlapping(spans: list[Span], others: list[Span]) -> list[Span]:
    """Returns the `spans` that overlap one of the `others`. Both lists are sorted."""
    ends = [end for _, end in others]
    nexts = (bisect.bisect(ends, start) for start, _ in spans)
    return [s for s, i in zip(spans, nexts, strict=True) if i < len(ends) and others[i][0] < s[1]]


def _is_within(place: int, spans: list[Span]) -> bool:
    index = bisect.bisect(spans, place, key=lambda span: span[0])
    return index > 0 and place <= spans[index - 1][1]
