"""Parses a row of chat data, in any of its forms, into a `Conversation` or a `Continuation`.

The forms are `messages`, ShareGPT, Alpaca, a prompt with its completion, and plain text. This is
the first step of `rows.py`, and knows nothing of templates. Each function named `_take_` removes
the fields that it reads from the row, so what remains can be reported as unused.
"""

import dataclasses
import json
from typing import Any

from nnx_fp8.data.chat.template import Message
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import corpus
from nnx_fp8.data.text.corpus import CHAT_FORMS

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
REASONING = ("reasoning_content", "reasoning", "thinking")
MAX_CHARACTERS, MAX_MESSAGES = 1 << 22, 1000

# ShareGPT's names for the roles, and OpenAI's older one for a tool.
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "function_call": "assistant"}
_OTHER_NAMES |= {"observation": "tool", "function": "tool"}
_TEXT_PARTS = (None, "text", "input_text", "output_text")


@dataclasses.dataclass
class Conversation:
    """A chat in one standard form, whichever form its row had."""

    messages: list[Message]
    """Each has a string as its `content`, and may have `reasoning_content` and `tool_calls`."""
    taught: list[int]
    """The indices of the messages to train on, all of them the assistant's."""
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What else the template is given, such as `tools`."""


@dataclasses.dataclass
class Continuation:
    """A prompt and the completion to train on, as plain strings that use no chat template."""

    prompt: str
    completion: str


def read(
    row: dict[str, Any], text_field: str
) -> tuple[Conversation | Continuation | None, list[str]]:
    """Parses a row. Returns what it holds, and the names of the fields that were not used.

    The first is None if the row's label is false or its weight is 0.
    """
    row = without_nulls(row)
    check_size(list(row.values()))
    found = _take_form(row, text_field)
    if found is None:
        raise DataError(f"this row has the fields {list(row)[:20]}. {CHAT_FORMS}")
    if _other_answer(row) not in (None, _last_answer(found)):
        raise DataError(
            f"the row holds a second answer, among {list(row)[:20]}. Only one can be trained on: "
            "make it the chat's last turn, or remove its fields."
        )
    variables = _take_variables(row)
    if isinstance(found, Conversation):
        found.variables = variables
        if system := _take_text(row, "system"):
            _put_first(found, {"role": "system", "content": system})
    elif variables or row.get("system"):
        raise DataError(
            f"'{next(iter(variables), 'system')}' needs a chat template, and strings are trained "
            "on without one. Write the row as 'messages', or remove the field."
        )
    return found if _is_wanted(row) else None, list(row)


def _take_form(row: dict[str, Any], text_field: str | None) -> Conversation | Continuation | None:
    """Parses the first form that the row has and removes its fields, or returns None for none."""
    for field in ("messages", "conversations", "conversation"):
        # Under the other two names, a string may be a chat's id.
        if field in row and (field == "messages" or _is_list(row[field])):
            return _conversation([], _messages(row.pop(field), field))
    prompt, completion = row.get("prompt"), row.get("completion")
    if isinstance(prompt, list) and isinstance(completion, list):
        given, learned = (_messages(row.pop(field), field) for field in ("prompt", "completion"))
        return _conversation(given, learned)
    if isinstance(prompt, str) and isinstance(completion, str):
        return Continuation(row.pop("prompt"), row.pop("completion"))
    if "instruction" in row and "output" in row:
        return _alpaca(row)
    if text_field is not None and text_field in row:  # Plain text among chats is all trained on.
        return Continuation("", corpus.text_of({text_field: row.pop(text_field)}, text_field))
    return None


def _alpaca(row: dict[str, Any]) -> Conversation:
    """Parses an Alpaca row: any `history`, then `instruction` and `input`, answered by `output`."""
    history = _parsed(row.pop("history", []), "'history'")
    if not (
        isinstance(history, list) and all(isinstance(h, list) and len(h) == 2 for h in history)
    ):
        raise DataError("'history' is no list of [question, answer] pairs.")
    question = "\n\n".join(filter(None, (_take_text(row, f) for f in ("instruction", "input"))))
    turns = [
        {"role": role, "content": content}
        for pair in [*history, [question, _take_text(row, "output")]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _conversation([], _messages(turns, "history"))


def _conversation(given: list[Message], learned: list[Message]) -> Conversation:
    """Joins context messages and `learned` ones, whose answers train unless their weight is 0."""
    messages, taught = given + learned, []
    for index, message in enumerate(messages):
        is_answer = message["role"] == "assistant" and index >= len(given)
        weight = message.pop("weight", is_answer)
        if weight not in (0, is_answer):
            allowed = "0, for context only, or 1" if is_answer else "0, since it is only context"
            raise DataError(f"message {index + 1} has the weight {weight!r}. Make it {allowed}.")
        if weight:
            taught.append(index)
    return Conversation(messages, taught)


def _put_first(conversation: Conversation, message: Message) -> None:
    """Inserts a message at the start of a conversation, unless it starts with that already."""
    if conversation.messages[0] != message:
        conversation.messages.insert(0, message)
        conversation.taught = [index + 1 for index in conversation.taught]


def _last_answer(found: Conversation | Continuation) -> str:
    """Returns the text of the completion or of the last message, stripped."""
    if isinstance(found, Continuation):
        return found.completion.strip()
    return found.messages[-1]["content"].strip()


def _other_answer(rest: dict[str, Any]) -> str | None:
    """Returns any second answer among the fields that the first form left, or else None."""
    if other := _take_form(dict(rest), None):
        return _last_answer(other)
    if isinstance(answer := rest.get("completion", rest.get("output")), list) and answer:
        return _messages(answer, "completion")[-1]["content"].strip()
    return answer.strip() if isinstance(answer, str) else None


def _is_wanted(row: dict[str, Any]) -> bool:
    """Whether to train on a row: not if its `label` is false or its `weight` is 0.

    Preference data marks a bad answer with that label. Both fields are removed once they are read.
    """
    label, weight = row.get("label"), row.pop("weight", 1)
    if weight not in (0, 1):
        raise DataError(f"the row has the weight {weight!r}. Make it 0, to leave it out, or 1.")
    if isinstance(label, bool):
        del row["label"]
    elif str(label).strip().lower() in ("0", "0.0", "false"):
        raise DataError(
            f"the label {label!r} may mark a bad answer. If it does, write it as false, without "
            "quotes, and the row is left out. If not, rename the field."
        )
    return label is not False and bool(weight)


def _take_variables(row: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns a row's template variables: tools, documents, `chat_template_kwargs`."""
    settings = _parsed(row.pop("chat_template_kwargs", ""), "'chat_template_kwargs'") or {}
    if not isinstance(settings, dict):
        raise DataError('\'chat_template_kwargs\' is no object, such as {"name": "value"}.')
    variables = {name: value for name, value in settings.items() if value not in (None, "", [])}
    if "functions" in row and "tools" not in row:  # OpenAI's older form.
        functions = _objects(row.pop("functions"), "'functions'")
        row["tools"] = [{"type": "function", "function": function} for function in functions]
    for field in ("tools", "documents"):
        items = _objects(row.pop(field, []), f"'{field}'")
        items = list(map(_tool, items)) if field == "tools" else items
        if items and variables.setdefault(field, items) != items:
            raise DataError(f"'chat_template_kwargs' has other '{field}' than the row has.")
    return variables


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool's definition, with its `parameters` parsed if they are a string of JSON."""
    function = function_of(tool)
    if isinstance(function, dict) and isinstance(function.get("parameters"), str):
        return with_function(tool, parameters=_parsed(function["parameters"], "'parameters'") or {})
    return tool


def _take_text(row: dict[str, Any], field: str) -> str:
    """Removes and returns a field that must be a string, or returns "" if it is absent."""
    if not isinstance(text := row.pop(field, ""), str):
        raise DataError(f"'{field}' is {text!r:.40}, not a string. Put it in quotes.")
    return text


def _messages(value: Any, field: str) -> list[Message]:
    """Parses the value of `field` as a list of messages, each in the standard form."""
    try:
        messages = _objects(value, field)
    except DataError:
        messages = []
    if not messages:
        raise DataError(f"'{field}' is no list of messages. {CHAT_FORMS}")
    if len(messages) > MAX_MESSAGES:
        raise DataError(f"'{field}' is over the limit of {MAX_MESSAGES:,} messages. Split the row.")
    return [_message(m, f"message {n} of '{field}'") for n, m in enumerate(messages, 1)]


def _message(fields: dict[str, Any], name: str) -> Message:
    """Returns a message in the standard form, which `Conversation.messages` describes.

    It translates ShareGPT's and OpenAI's older spellings. `name` is the message's, for errors.
    """
    message = without_nulls(fields)
    if "role" not in message and "from" in message:  # ShareGPT
        speaker = message.pop("from")
        field = "function_call" if speaker == "function_call" else "content"
        message = {"role": speaker, field: message.pop("value", None)} | message
    if isinstance(role := message.get("role"), str):
        message["role"] = _OTHER_NAMES.get(role := role.strip().lower(), role)
    if message.get("role") not in ROLES:
        raise DataError(
            f"{name} has the role {message.get('role')!r}, not one of {', '.join(ROLES)}. "
            + CHAT_FORMS
        )

    calls = _objects(message.pop("tool_calls", []), f"'tool_calls' in {name}")
    older = _objects(message.pop("function_call", []), f"'function_call' in {name}")
    if calls := calls + [{"type": "function", "function": function} for function in older]:
        message["tool_calls"] = [_call(call, name) for call in calls]
    if thoughts := {_take_text(message, field) for field in REASONING} - {""}:
        if len(thoughts) > 1:
            raise DataError(f"{name} has different reasoning in two fields. Keep one.")
        message["reasoning_content"] = thoughts.pop()

    content: Any = message.get("content", "" if calls or "reasoning_content" in message else None)
    if _is_text_in_parts(content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise DataError(f"{name} has no text, or more than text, as its content. {CHAT_FORMS}")
    return message | {"content": content}


def _call(call: dict[str, Any], name: str) -> dict[str, Any]:
    """Checks a tool call, and parses its `arguments` if they are a string of JSON."""
    call = without_nulls(call)
    function = function_of(call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise DataError(
            f"a call in {name} names no function. A call is "
            '{"type": "function", "function": {"name": "...", "arguments": {...}}}.'
        )
    if isinstance(arguments := function.get("arguments"), str):
        parsed = _parsed(arguments, f"'arguments' in {name}")
        return with_function(call, arguments={} if parsed == "" else parsed)
    return call


def function_of(call: dict[str, Any]) -> Any:
    """Returns the dict that names a call or a tool: its "function", or else the object itself."""
    return call.get("function", call)


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """Returns a copy of a call or a tool, with `changes` made to its `function_of`."""
    return call | ({"function": call["function"] | changes} if "function" in call else changes)


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """Returns `value` as a list of dicts. The list, or each dict, may be a string of JSON."""
    value = _parsed(value, name) or []
    items = [_parsed(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise DataError(f"{name} is no list of objects: {value!r:.60}")
    return items


def _parsed(value: Any, name: str) -> Any:
    """Parses a string as JSON. A blank string gives "", and other values stay as they are."""
    if not isinstance(value, str):
        return value
    try:
        return value.strip() and json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is a string, but no JSON ({error}): {value!r:.60}") from None


def _is_list(value: Any) -> bool:
    """Whether a value is a list, or a string that looks like a JSON list."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _is_text_in_parts(content: Any) -> bool:
    """Whether a content is a list of only text parts, as in `[{"type": "text", "text": "..."}]`."""
    if not (isinstance(content, list) and content and all(isinstance(p, dict) for p in content)):
        return False
    return all(isinstance(p.get("text"), str) and p.get("type") in _TEXT_PARTS for p in content)


def check_size(values: list[Any]) -> None:
    """Raises if the values, with all that is nested in them, have over `MAX_CHARACTERS` of text.

    A value that is no string counts as one character. The list `values` is extended in place.
    """
    total = 0
    for value in values:  # The list grows on the way.
        total += len(value) if isinstance(value, str) else 1
        if total > MAX_CHARACTERS:
            raise DataError(
                f"the row is over the limit of {MAX_CHARACTERS:,} characters. Split it."
            )
        if isinstance(value, dict | list):
            values += [*value, *value.values()] if isinstance(value, dict) else value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops the fields that are None, since a table gives each row the fields of all others."""
    return {name: value for name, value in fields.items() if value is not None}
