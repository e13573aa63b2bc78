"""Renders conversations by a model's chat template, and finds the assistant's turns in the text.

It gives the template the variables, filters and functions that transformers does, and runs it in
`sandbox.py`. `lessons.py` uses it for training, and the models use it for prompts.
"""

import bisect
import datetime
import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text.tokenizer import Tokenizer
from nnx_fp8.errors import require

Message = dict[str, Any]
Span = tuple[int, int]

# Noncharacters, which no text should hold. They mark places in what a template writes.
_CONTENT, _BEGIN, _END = "\ufdd0", "\ufdd1", "\ufdd2"
UNSEEN = "\ufdd3"
"""A character to put inside a tag so that a template misses it. Rendering removes it afterwards."""
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class ChatTemplate:
    """A tokenizer's Jinja chat template, compiled in a sandbox since it is untrusted code.

    With `with_tools`, it is the tokenizer's `tool_use` template, if there is one.
    """

    def __init__(self, tokenizer: Tokenizer, with_tools: bool = False):
        source = getattr(tokenizer, "config", {}).get("chat_template")
        if isinstance(source, list):  # Several, by name.
            source = {entry["name"]: entry["template"] for entry in source}
        if isinstance(source, dict):
            source = source.get("tool_use" if with_tools and "tool_use" in source else "default")
        if not source:
            raise DataError(
                "The tokenizer has no chat template, so it cannot write out a conversation. Use a "
                "model that was tuned for chat, or put a chat_template.jinja in its folder."
            )
        self._variables = getattr(tokenizer, "special_tokens", {})
        self.has_tags = bool(_GENERATION_TAG.search(source))
        # {% generation %} is transformers' own tag. It is rewritten as a filter block, which
        # treats white space in the same way, and marks the text inside it.
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generation") + tag[3], source
        )
        jinja = require("jinja2", "hf")
        from nnx_fp8.data.chat import sandbox

        environment = sandbox.Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters |= {"tojson": _to_json, "generation": lambda text: _BEGIN + text + _END}
        environment.globals |= {"raise_exception": _raise, "strftime_now": _now}
        try:
            self._render = functools.partial(sandbox.render, environment.metered(source))
        except (jinja.TemplateError, RecursionError, SyntaxError) as error:
            raise DataError(f"The tokenizer's chat template is not valid Jinja: {error}") from None
        names = {node.name for node in environment.parse(source).find_all(jinja.nodes.Name)}
        self.variables = names - {"messages", "add_generation_prompt", "prompt", "self"}
        """The names that the template uses, which are those that a row may set."""

    def render(self, messages: Sequence[Message], prompt: bool = False, **variables: Any) -> str:
        """Returns the messages as text. `prompt` adds the header of the assistant's next turn."""
        return self._marked(messages, prompt, variables).replace(_BEGIN, "").replace(_END, "")

    def tagged_spans(self, messages: Sequence[Message], variables: Any) -> list[Span]:
        """Returns the character ranges of the rendered text that `{% generation %}` tags mark."""
        parts = re.split(f"[{_BEGIN}{_END}]", self._marked(messages, False, variables))
        edges = list(itertools.accumulate(map(len, parts)))
        return list(zip(edges[::2], edges[1::2], strict=False))

    def end_of_turn(self) -> str:
        """Returns the text that the template writes after an answer, such as "<|im_end|>"."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _CONTENT}]
        return self.render(messages).partition(_CONTENT)[2].strip()

    def span(self, messages: Sequence[Message], turn: int, text: str, variables: Any) -> Span:
        """Returns the character range of message `turn` in `text`, the rendered conversation.

        It runs from the end of the turn's header through its closing token. The text around the
        turn is found by rendering with a mark in place of its content. A search would not do, since
        a template may rewrite the content, or write the last turn differently from others.
        """
        marked = [*messages[:turn], messages[turn] | {"content": _CONTENT}]
        head, mark, tail = self.render([*marked, *messages[turn + 1 :]], **variables).partition(
            _CONTENT
        )
        if not mark and messages[turn].get("tool_calls"):  # Its calls are written in its place.
            start = len(_common(self.render(messages[:turn], True, **variables), text))
            return start, len(
                _common(self.render(messages[: turn + 1], **variables), text).rstrip()
            )
        if not (mark and text.endswith(tail)):
            raise DataError(
                f"the chat template does not show where message {turn + 1} ends. Put "
                "{% generation %} tags around the assistant's turns in it."
            )
        start = len(_common(head, text))
        prompt = self.render(messages[:turn], True, **variables) if turn else None
        if prompt is not None and head.startswith(prompt):
            start = min(start, len(prompt))  # All after the prompt is the model's to write.
        closing = self.render(marked, **variables).partition(_CONTENT)[2]
        return start, len(text) - len(tail) + len(_common(closing, tail).rstrip())

    def _marked(self, messages: Sequence[Message], prompt: bool, variables: Any) -> str:
        """Renders the messages, with marks left around what `{% generation %}` blocks write."""
        given = {"tools": None, "documents": None} | self._variables | variables
        try:
            text = self._render(given | {"messages": messages, "add_generation_prompt": prompt})
        except (OverflowError, MemoryError) as error:
            cause = str(error) or "it runs out of memory"
            raise DataError(f"the chat template was stopped: {cause}. Mend the template.") from None
        except Exception as error:  # A template may fail in any way that Python can.
            raise DataError(f"the chat template refuses this conversation: {error}") from None
        return text.replace(UNSEEN, "")


def common_length(a: Sequence, b: Sequence) -> int:
    """Returns the length of the common prefix of two sequences."""
    # By bisection, since slices compare far faster than a loop over their items.
    return bisect.bisect(range(1, min(len(a), len(b)) + 1), False, key=lambda n: a[:n] != b[:n])


def _common(a: str, b: str) -> str:
    """Returns the common prefix of two strings."""
    return a[: common_length(a, b)]


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter for templates. Jinja's own would escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _now(format: str) -> str:
    return datetime.datetime.now().strftime(format)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
