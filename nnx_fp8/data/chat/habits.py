"""Hands each part of a message to a template in the form that this template reads.

Templates differ in where they look for reasoning, and in what they expect of a call. Each habit
is found once, by rendering a small conversation.
"""

import functools
import json
import re

from nnx_fp8.data.chat.forms import REASONING, function_of, with_function
from nnx_fp8.data.chat.template import UNSEEN, ChatTemplate, Message
from nnx_fp8.data.messages import DataError

QUESTION = {"role": "user", "content": "a"}

_WORD = "probeword"
_ANSWER = {"role": "assistant", "content": "b"}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


class Habits:
    def __init__(self, template: ChatTemplate):
        self._template = template

    def spelled(self, message: Message, is_last: bool) -> Message:
        """A message of a `Conversation`, as the template is to be given it."""
        if message["role"] == "developer" and not self._knows_developer:
            return message | {"role": "system"}
        if message["role"] == "assistant":
            message = self._with_reasoning(dict(message), is_last)
        return _with_calls(message, *self._call_form) if "tool_calls" in message else message

    def _with_reasoning(self, message: Message, is_last: bool) -> Message:
        reasoning, answer = message.pop("reasoning_content", None), message["content"]
        is_inline = reasoning is None
        if is_inline:
            if not (tagged := _THOUGHT.fullmatch(answer)):
                return message
            reasoning, answer = tagged[1].strip("\n"), tagged[2].lstrip("\n")
        if self._reasoning_field:
            return message | {self._reasoning_field: reasoning, "content": answer}
        if is_last and self._opened_thought:
            # The template asks for reasoning, and would cut it from any finished turn.
            text = f"{self._opened_thought}{reasoning}\n</think{UNSEEN}>\n\n{answer}"
            return message | {"content": text}
        if is_inline:
            return message
        return message | {"content": f"<think>\n{reasoning}\n</think>\n\n{answer}"}

    @functools.cached_property
    def _knows_developer(self) -> bool:
        return _WORD in self._text([{"role": "developer", "content": _WORD}, QUESTION])

    @functools.cached_property
    def _reasoning_field(self) -> str | None:
        shown = (f for f in REASONING if _WORD in self._text([QUESTION, _ANSWER | {f: _WORD}]))
        return next(shown, None)

    @functools.cached_property
    def _opened_thought(self) -> str:
        """The `<think>` with which the prompt ends, if the template also cuts what follows it."""
        if _WORD in self._text([QUESTION, _ANSWER | {"content": f"<think>{_WORD}</think>b"}]):
            return ""
        opened = re.search(r"<think>\s*\Z", self._text([QUESTION], prompt=True))
        return opened[0] if opened else ""

    @functools.cached_property
    def _call_form(self) -> tuple[str | None, bool]:
        """The content of a turn that only calls, and whether arguments must be JSON text."""
        arguments = {"a": _WORD}
        function = {"name": "f", "arguments": arguments}
        call = {"id": "123456789", "type": "function", "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        for form in [("", False), (None, False), ("", True), (None, True)]:
            text = self._text([QUESTION, _with_calls(answer, *form)])
            if _WORD in text and repr(arguments) not in text:
                return form
        return "", False

    def _text(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self._template.render(messages, prompt, tools=[])
        except DataError:
            return ""


def _with_calls(message: Message, no_content: str | None, as_text: bool) -> Message:
    calls = message["tool_calls"]
    if as_text:
        texts = (json.dumps(function_of(c).get("arguments", {}), ensure_ascii=False) for c in calls)
        calls = [with_function(c, arguments=text) for c, text in zip(calls, texts, strict=True)]
    return message | {"content": message["content"] or no_content, "tool_calls": calls}
