"""Finds where a template writes each part of a conversation, and which parts it drops.

The conversation is rendered a second time, with numbered marks around every text in it. So the cost
is two renderings, however many turns there are. `lessons.py` uses the marks' positions to find the
spans to train on, and refuses rows by the marks that are missing.
"""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnx_fp8.data.chat.forms import REASONING, function_of, with_function
from nnx_fp8.data.chat.template import ChatTemplate, Message

# Marks are letters and digits, which no template escapes. Part n lies between marks 2n and 2n + 1.
_STEM = "q7zx9k"
_MARK = re.compile(rf"{_STEM}(\d+)k")
_THINK_TAG = re.compile(r"(</?think>)")


class Part(NamedTuple):
    """One piece of text in the message with index `turn`."""

    turn: int
    kind: str
    """Which piece it is: "content", "reasoning", or "tool_calls" for the name in a call."""


class Trace:
    """Renders a conversation with marks around its parts, to find where each lands in the text.

    `text` is the rendering with the marks removed. `places` and `dropped` have the findings.
    """

    def __init__(self, template: ChatTemplate, messages: Sequence[Message], variables: Any):
        self._parts: list[Part] = []
        marked = [self._marked(message, turn) for turn, message in enumerate(messages)]
        pieces = _MARK.split(template.render(marked, **variables))
        self.text = "".join(pieces[::2])
        found: dict[int, int] = {}
        place = 0
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            place += len(piece)
            found.setdefault(int(mark), place)

        self.dropped: list[Part] = []
        """The parts that the text lacks, wholly or at one end."""
        self.places: dict[int, list[int]] = collections.defaultdict(list)
        """For each turn, the positions in `text` at which its written parts begin and end."""
        for number, part in enumerate(self._parts):
            if 2 * number in found and 2 * number + 1 in found:
                self.places[part.turn] += [found[2 * number], found[2 * number + 1]]
            else:
                self.dropped.append(part)

    def _marked(self, message: Message, turn: int) -> Message:
        """Returns a copy of a message with marks around its reasoning, content and calls' names."""
        marked, content = dict(message), message["content"]
        for field in REASONING:
            if message.get(field, "").strip():
                marked[field] = self._around(message[field], Part(turn, "reasoning"))
        if content and content.strip():
            # A template may take the tags away, so each stretch between them is a part.
            pieces = _THINK_TAG.split(content)
            closed = max((i for i, piece in enumerate(pieces) if piece == "</think>"), default=0)
            for i in range(0, len(pieces), 2):
                is_thought = i < closed and message["role"] == "assistant"
                if pieces[i].strip():
                    part = Part(turn, "reasoning" if is_thought else "content")
                    pieces[i] = self._around(pieces[i], part)
            marked["content"] = "".join(pieces)
        if "tool_calls" in message:
            part = Part(turn, "tool_calls")
            marked["tool_calls"] = [
                with_function(call, name=self._around(function_of(call)["name"], part))
                for call in message["tool_calls"]
            ]
        if marked == message and message["role"] == "assistant":  # An empty answer has a place too.
            marked["content"] += self._around("", Part(turn, "content"))
        return marked

    def _around(self, text: str, part: Part) -> str:
        """Registers a part, and returns its text between two numbered marks.

        The marks go inside any outer white space, which a template may trim.
        """
        number, core = 2 * len(self._parts), text.strip()
        self._parts.append(part)
        start = len(text) - len(text.lstrip())
        marked = f"{_STEM}{number}k{core}{_STEM}{number + 1}k"
        return text[:start] + marked + text[start + len(core) :]
