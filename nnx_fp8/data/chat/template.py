"""A model's chat template: rendering conversations, and finding the assistant's turns in them."""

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
"""Hides a tag in a message from the template. It is taken out of the text afterwards."""
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class ChatTemplate:
    """A template is a program from the model's folder, so it runs in a sandbox."""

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
        # A tag of transformers' own becomes a filter block, which treats white space alike.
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
        """The names that it reads, and that a row may set."""

    def render(self, messages: Sequence[Message], prompt: bool = False, **variables: Any) -> str:
        """With `prompt`, the text ends where the assistant's next turn begins."""
        return self._marked(messages, prompt, variables).replace(_BEGIN, "").replace(_END, "")

    def tagged_spans(self, messages: Sequence[Message], variables: Any) -> list[Span]:
        """Where in the text its `{% generation %}` blocks lie."""
        parts = re.split(f"[{_BEGIN}{_END}]", self._marked(messages, False, variables))
        edges = list(itertools.accumulate(map(len, parts)))
        return list(zip(edges[::2], edges[1::2], strict=False))

    def end_of_turn(self) -> str:
        """What the template writes after an assistant's last words."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _CONTENT}]
        return self.render(messages).partition(_CONTENT)[2].strip()

    def span(self, messages: Sequence[Message], turn: int, text: str, variables: Any) -> Span:
        """From the end of the turn's header through its closing token.

        The text around a turn is found by rendering it with a mark for its content. A template may
        trim or rewrite the content, and may write the last turn in another way than earlier ones.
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
    """How many items both start with."""
    # By bisection, since slices compare far faster than a loop over their items.
    return bisect.bisect(range(1, min(len(a), len(b)) + 1), False, key=lambda n: a[:n] != b[:n])


def _common(a: str, b: str) -> str:
    return a[: common_length(a, b)]


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _now(format: str) -> str:
    return datetime.datetime.now().strftime(format)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
