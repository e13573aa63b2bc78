"""Rewrites each message into the form that a particular chat template reads.

Templates differ in where they look for reasoning, in whether they know the `developer` role, and in
what they expect of a tool call. Each such habit is found once, by rendering a small probe
conversation. `lessons.py` passes every message through `Habits.spelled` before it renders.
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
    """What one template expects of messages, found by probing it when first needed."""

    def __init__(self, template: ChatTemplate):
        self._template = template

    def spelled(self, message: Message, is_last: bool) -> Message:
        """Rewrites a message of a `Conversation` into the form that the template reads."""
        if message["role"] == "developer" and not self._knows_developer:
            return message | {"role": "system"}
        if message["role"] == "assistant":
            message = self._with_reasoning(dict(message), is_last)
        return _with_calls(message, *self._call_form) if "tool_calls" in message else message

    def _with_reasoning(self, message: Message, is_last: bool) -> Message:
        """Moves an answer's reasoning to the field that the template reads, or into think tags."""
        reasoning, answer = message.pop("reasoning_content", None), message["content"]
        is_inline = reasoning is None
        if is_inline:
            if not (tagged := _THOUGHT.fullmatch(answer)):
                return message
            reasoning, answer = tagged[1].strip("\n"), tagged[2].lstrip("\n")
        if self._reasoning_field:
            return message | {self._reasoning_field: reasoning, "content": answer}
        if is_last and self._opened_thought:
            # The template's prompt opens a <think>, but it cuts reasoning from any finished turn.
            # So the closing tag is disguised, and the template leaves the text alone.
            text = f"{self._opened_thought}{reasoning}\n</think{UNSEEN}>\n\n{answer}"
            return message | {"content": text}
        if is_inline:
            return message
        return message | {"content": f"<think>\n{reasoning}\n</think>\n\n{answer}"}

    @functools.cached_property
    def _knows_developer(self) -> bool:
        """Whether the template writes a message with the role `developer`."""
        return _WORD in self._text([{"role": "developer", "content": _WORD}, QUESTION])

    @functools.cached_property
    def _reasoning_field(self) -> str | None:
        """The field of a message from which the template reads reasoning, or None."""
        shown = (f for f in REASONING if _WORD in self._text([QUESTION, _ANSWER | {f: _WORD}]))
        return next(shown, None)

    @functools.cached_property
    def _opened_thought(self) -> str:
        """The `<think>` that ends the prompt, if the template cuts all reasoning, or else ""."""
        if _WORD in self._text([QUESTION, _ANSWER | {"content": f"<think>{_WORD}</think>b"}]):
            return ""
        opened = re.search(r"<think>\s*\Z", self._text([QUESTION], prompt=True))
        return opened[0] if opened else ""

    @functools.cached_property
    def _call_form(self) -> tuple[str | None, bool]:
        """How the template takes tool calls, as the last two arguments of `_with_calls`."""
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
        """Renders a trial conversation, or returns "" if the chat template refuses it.

        With `prompt`, the text ends with the opening of the assistant's next turn.
        """
        try:
            return self._template.render(messages, prompt, tools=[])
        except DataError:
            return ""


def _with_calls(message: Message, no_content: str | None, as_text: bool) -> Message:
    """Returns a message that has tool calls, with `no_content` in place of an empty content.

    With `as_text`, the calls' arguments become strings of JSON.
    """
    calls = message["tool_calls"]
    if as_text:
        texts = (json.dumps(function_of(c).get("arguments", {}), ensure_ascii=False) for c in calls)
        calls = [with_function(c, arguments=text) for c, text in zip(calls, texts, strict=True)]
    return message | {"content": message["content"] or no_content, "tool_calls": calls}
