"""Every part of a chat row has its effect, or the row is refused."""

import copy
import itertools
import json
import random

import numpy as np
import pytest
from chat_models import HABITS, TEMPLATES, write_tokenizer

from nnx_fp8 import UserError
from nnx_fp8.data import load_tokenizer
from nnx_fp8.data.chat import sandbox
from nnx_fp8.data.chat.earlier import EarlierEncoder
from nnx_fp8.data.chat.rows import RowEncoder


def user(content):
    return {"role": "user", "content": content}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments, name="f"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


Q, TOOL = user("q"), {"type": "function", "function": {"name": "f"}}
ASKED = "<start>user\nq<end><start>assistant\n"


@pytest.fixture
def encoder(tmp_path):
    return lambda template, **more: RowEncoder(
        load_tokenizer(write_tokenizer(tmp_path, template)), **more
    )


def shown(encode, row):
    """The text of each example, with what is trained on in «»."""
    texts = []
    for ids, trained in encode(row if isinstance(row, dict) else {"messages": row}).examples:
        runs = itertools.groupby(zip(ids, trained, strict=True), key=lambda pair: pair[1])
        parts = ((flag, encode._tokenizer.decode([i for i, _ in run])) for flag, run in runs)
        texts.append("".join(f"«{text}»" if flag else text for flag, text in parts))
    return texts


@pytest.mark.parametrize("field", [None, "reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_taught_wherever_it_is_written(encoder, field):
    row = [Q, answer("b", **{field: "why"}) if field else answer("<think>\nwhy\n</think>\n\nb")]
    assert shown(encoder("thinker"), row) == [ASKED + "«<think>why</think>b<end>»"]
    other_field = HABITS["thinker"].replace("reasoning_content", "thinking")
    assert shown(encoder(other_field), row) == [ASKED + "«<think>why</think>b<end>»"]
    assert shown(encoder("caller"), row) == [ASKED + "«<think>\nwhy\n</think>\n\nb<end>»"]
    assert shown(encoder("distilled"), row) == [
        "<start>Qq<start>A<think>\n«why\n</think>\n\nb<end>»"
    ]
    with pytest.raises(UserError, match=r"not write the reasoning of message 2.*Remove"):
        shown(encoder("qwen"), row)


def test_an_answer_whose_reasoning_is_cut_later_gets_an_example_of_its_own(encoder):
    row = [Q, answer("<think>x</think>a"), Q, answer("b"), Q, answer("c", thinking="y")]
    assert shown(encode := encoder("thinker"), row) == [
        ASKED + "«<think>x</think>a<end>»",
        f"{ASKED}a<end>{ASKED}«b<end>»{ASKED}«<think>y</think>c<end>»",
    ]
    assert "an example of their own" in encode.notes()[0]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("caller", f"{ASKED}a<end>{ASKED}«b<end>»{ASKED}c<end>"),
        (
            "tagged",
            "<start>q<end><start>a<end><start>q<end><start>«b»<end><start>q<end><start>c<end>",
        ),
    ],
)
def test_an_answer_of_weight_0_is_only_context(encoder, template, expected):
    row = [Q, answer("a", weight=0), Q, answer("b", weight=1), Q, answer("c", weight=0.0)]
    assert shown(encoder(template), row) == [expected]


@pytest.mark.parametrize("arguments", [{"a": "é"}, '{"a":"\\u00e9"}'])
def test_a_turn_that_only_calls_is_taught_as_its_call(encoder, arguments):
    row = [Q, answer(None, tool_calls=[call(arguments)]), {"role": "tool", "content": "7"}]
    called = '<call>f {"a": "é"}</call>'
    assert shown(encoder("distilled"), row) == ['<start>Qq<start>A«f:{"a": "é"}<end>»<start>Q7']
    assert shown(encoder("caller"), row) == [f"{ASKED}«{called}<end>»<start>tool\n7<end>"]
    assert shown(encoder("bracketed"), row) == [f"[Q]q[/Q]«{called}</s>»[Q]7[/Q]"]


@pytest.mark.parametrize(("template", "role"), [("thinker", "system"), ("caller", "developer")])
def test_a_developers_message_is_the_systems_unless_the_template_knows_it(encoder, template, role):
    [text] = shown(encoder(template), [{"role": "developer", "content": "d"}, Q, answer("a")])
    assert text.startswith(f"<start>{role}\nd<end>{ASKED}«")


def test_a_templates_settings_reach_it(encoder):
    for thinks, end in [(False, "<think></think>«a<end>»"), (True, "«<think></think>a<end>»")]:
        row = {"messages": [Q, answer("a")], "chat_template_kwargs": {"enable_thinking": thinks}}
        assert shown(encoder("thinker"), row) == [ASKED + end]


def test_rows_marked_as_bad_are_left_out_and_unused_parts_are_named_once(encoder):
    encode, row = encoder("caller"), {"prompt": [Q | {"name": "Ann"}], "completion": [answer("a")]}
    assert encode(row | {"label": False}) is None and encode(row | {"weight": 0}) is None
    for number in range(3):
        assert shown(encode, row | {"label": True, "id": number}) == [ASKED + "«a<end>»"]
    assert encode.notes() == [
        "Left out, with the label false or the weight 0: 2.",
        "Not used: 'id', 'name' of messages.",
    ]


SYSTEM, CALLS = {"role": "system", "content": "s"}, [call({"a": 1})]
NAMES_ONLY = HABITS["caller"].replace("{{ c.function.arguments | tojson }}", "")
CALLS_UNTAGGED = TEMPLATES["tagged"].replace("<end>", "{{ m.tool_calls }}<end>")


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        ("caller", [Q, answer("words", tool_calls=CALLS)], "the content of message 2"),
        ("gemma", [Q, answer(None, tool_calls=CALLS)], "'tool_calls' of message 2"),
        ("distilled", [Q, answer("words", tool_calls=CALLS)], "'tool_calls' of message 2"),
        (NAMES_ONLY, [Q, answer(None, tool_calls=CALLS)], "the 'arguments' of calls"),
        (CALLS_UNTAGGED, [Q, answer("a", tool_calls=CALLS)], "tags .* leave out some of message 2"),
        ("bracketed", [SYSTEM, Q, answer("a")], r"message 1 \(system\)"),
        ("distilled", [SYSTEM, SYSTEM | {"role": "developer"}, Q, answer("a")], "message 1"),
        ("thinker", [Q, {"role": "ipython", "content": "7"}, answer("a")], r"2 \(ipython\)"),
        ("thinker", [Q, answer("first <think>x</think>a")], "reasoning of message 2"),
        ("distilled", {"tools": [TOOL]}, "does not use 'tools'"),
        ("{% set t = tools %}" + HABITS["distilled"], {"tools": [TOOL]}, "does not use 'tools'"),
        ("caller", {"chat_template_kwargs": {"messages": "m"}}, "does not use 'messages'"),
        ("caller", {"documents": [{"text": "d"}]}, "does not use 'documents'"),
        ("caller", {"chat_template_kwargs": {"enable_thinking": False}}, "'enable_thinking'"),
        ("caller", {"tools": "get_weather"}, "'tools' is a string, but no JSON"),
        ("caller", {"label": "False"}, "may mark a bad answer"),
        ("caller", {"prompt": "q", "completion": "other"}, "a second answer"),
        ("caller", {"completion": [answer("other")]}, "a second answer"),
        ("caller", [Q, answer("a", weight=0.5)], "the weight 0.5"),
        ("caller", [Q | {"weight": 1}, answer("a")], "only context"),
        ("caller", [Q, answer("a", reasoning="x", thinking="y")], "reasoning in two fields"),
        ("caller", [Q, answer(None, tool_calls=[call('{"a":')])], "'arguments' in message 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_part_that_would_have_no_effect_is_refused(encoder, template, row, message):
    row = {"messages": [Q, answer("a")]} | (row if isinstance(row, dict) else {"messages": row})
    with pytest.raises(UserError, match=message):
        encoder(template)(row)


def test_a_null_that_json_holds_is_kept_and_a_tools_parameters_may_be_text(encoder):
    tool = {"function": {"parameters": '{"b": null}'}}
    row = {"messages": [Q, answer(None, tool_calls=[call({"a": None})])], "tools": [tool]}
    assert shown(encode := encoder("caller"), row) == [
        '<tool>{"function": {"parameters": {"b": null}}}'
        + ASKED
        + '«<call>f {"a": null}</call><end>»'
    ]
    assert "a null among a call's arguments" in encode.notes()[0]


def test_sharegpt_and_alpaca_rows_are_the_same_conversation(encoder):
    said = {"system": "s", "human": "h", "gpt": "g", "user": "q\n\ni", "assistant": "a"}
    turns = [{"from": speaker, "value": text} for speaker, text in said.items()]
    expected = (
        "<start>system\ns<end><start>user\nh<end><start>assistant\n«g<end>»"
        "<start>user\nq\n\ni<end><start>assistant\n«a<end>»"
    )
    encode = encoder("caller")
    for row in [
        {"conversations": turns},
        {"conversations": json.dumps(turns[1:]), "system": "s"},
        {"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [["h", "g"]]},
    ]:
        assert shown(encode, row) == [expected]
    assert shown(encode, {"instruction": "q", "input": "", "output": "a"}) == [ASKED + "«a<end>»"]
    assert not encode.notes()


def test_calls_in_sharegpts_form_and_in_openais_older_one_are_the_same(encoder):
    encode, function = encoder("caller"), {"name": "f", "arguments": '{"a": 1}'}
    said = {"Human": "q", "function_call": json.dumps(function), "observation": "7"}
    usual = [Q, answer(None, tool_calls=CALLS), {"role": "tool", "content": "7"}]
    older = [Q, answer(None, function_call=function), {"role": "function", "content": "7"}]
    for row in [
        {"conversations": [{"from": k, "value": v} for k, v in said.items()], "tools": [TOOL]},
        {"messages": older, "functions": [TOOL["function"]]},
    ]:
        assert shown(encode, row) == shown(encode, {"messages": usual, "tools": [TOOL]})


def test_a_template_that_acts_on_what_a_message_says_is_followed(encoder):
    template = "{% if messages[0].content == 'q' %}!{% endif %}" + HABITS["caller"]
    assert shown(encoder(template), [Q, answer(" a"), Q, answer("")]) == [
        f"!{ASKED}«a<end>»{ASKED}«<end>»"
    ]


def random_row(draw):
    """A row in which no two texts are the same."""
    words = (f"w{number}" for number in itertools.count())
    messages = []
    if draw.random() < 0.3:
        messages.append({"role": draw.choice(["system", "developer"]), "content": next(words)})
    for _ in range(draw.randint(1, 3)):
        messages.append(user(next(words)))
        if draw.random() < 0.25:
            calls = [call({next(words): next(words)}, next(words))]
            messages.append(answer(draw.choice([None, None, next(words)]), tool_calls=calls))
            messages.append({"role": "tool", "content": next(words)})
        more = draw.choice([{}, {}, {"weight": 0}, {"thinking": next(words)}, None])
        inline = f"<think>{next(words)}</think>" if more is None else ""
        messages.append(answer(inline + next(words), **more or {}))
    tools = {"tools": [{"name": next(words)}]} if draw.random() < 0.2 else {}
    return {"messages": messages, **tools}


def changes(row):
    """The row with one word edited, or with one field or message dropped."""
    text = json.dumps(row)
    for number in range(text.count("w") * 3):
        for end in '"<':
            if (word := f"w{number}{end}") in text:
                yield json.loads(text.replace(word, f"x{word}"))
    if "tools" in row:
        yield {"messages": row["messages"]}
    for index, message in enumerate(row["messages"]):
        for field in [None, *message.keys() & {"weight", "thinking", "tool_calls"}]:
            changed = copy.deepcopy(row)
            changed["messages"][index].pop(field) if field else changed["messages"].pop(index)
            yield changed


@pytest.mark.parametrize("template", [*TEMPLATES, *HABITS])
def test_to_drop_or_edit_any_part_changes_the_tokens_or_the_mask(encoder, template):
    encode, accepted = encoder(template), 0

    def outcome(row):
        try:
            return [(ids.tolist(), trained.tolist()) for ids, trained in encode(row).examples]
        except UserError:
            return None

    for seed in range(40):
        if before := outcome(row := random_row(random.Random(seed))):
            accepted += 1
            for changed in changes(row):
                assert outcome(changed) != before, (row, changed)
    assert accepted >= 5


@pytest.mark.parametrize("template", [*TEMPLATES, *HABITS])
def test_plain_chats_keep_the_tokens_and_masks_that_they_had(encoder, template):
    encode, draw = encoder(template), random.Random(0)
    texts = ["a", " b ", "c\n", "<end>", "x<start>assistant\ny", "é é"]
    for _ in range(30):
        turns = [user, answer] * draw.randint(1, 3) + [user] * draw.randint(0, 1)
        row = {"messages": [turn(draw.choice(texts)) for turn in turns]}
        np.testing.assert_equal(encode(row).examples, [EarlierEncoder(encode._tokenizer, "")(row)])


@pytest.mark.parametrize("calls", [{}, {"tool_calls": CALLS}], ids=["words", "calls"])
def test_the_work_is_linear_in_the_turns_and_stops_at_the_context(encoder, monkeypatch, calls):
    rendered, tokenized, render = [], [], sandbox.render
    monkeypatch.setattr(sandbox, "render", lambda *a: rendered.append(t := render(*a)) or t)

    def work(turns, more, **limit):
        encode = encoder("thinker", **limit)
        bare_ids = encode._tokenizer.bare_ids
        encode._tokenizer.bare_ids = lambda text: tokenized.append(text) or bare_ids(text)
        rendered.clear(), tokenized.clear()
        examples = encode({"messages": [user("q" * 99), answer("a" * 99, **more)] * turns}).examples
        return np.array([len("".join(rendered)), len("".join(tokenized))]), examples

    assert (work(200, calls)[0] < 11 * work(20, calls)[0]).all()
    (few, _), (many, examples) = (work(n, {"thinking": "t"}, context=500) for n in (20, 200))
    assert many[0] < 11 * few[0] and many[1] < 1.1 * few[1] and len(examples) == 4
    [whole], [cut] = work(20, calls)[1], work(20, calls, context=500)[1]
    np.testing.assert_equal([a[:501] for a in cut], [a[:501] for a in whole])
    assert len(cut.ids) == 502 and cut.trained[-1]


@pytest.mark.transformers
@pytest.mark.parametrize("template", ["thinker", "caller", "bracketed"])
def test_reasoning_and_tool_rows_give_the_ids_of_transformers(encoder, tmp_path, template):
    import transformers

    encode, theirs = encoder(template), transformers.AutoTokenizer.from_pretrained(tmp_path)
    reasoned = answer("b", reasoning_content="x") if template == "thinker" else answer("<think>x")
    messages = [Q, answer("", tool_calls=CALLS), {"role": "tool", "content": "7"}, reasoned]
    [(ids, _)] = encode({"messages": messages, "tools": json.dumps([TOOL])}).examples
    expected = theirs.apply_chat_template(messages, tools=[TOOL], return_dict=True)
    assert ids.tolist() == expected["input_ids"]
