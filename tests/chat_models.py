"""A tokenizer with one token for each byte, and chat templates in the styles of three families."""

import json

SPECIAL = ["<s>", "</s>", "<start>", "<end>"]
TEMPLATES = {
    # It adds a system turn, and writes the last answer in another way than the earlier ones.
    "qwen": (
        "{% if messages[0].role != 'system' %}<start>system\nBe kind.<end>\n{% endif %}"
        "{% for m in messages %}<start>{{ m.role }}\n"
        "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}"
        "{{ m.content.split('</think>')[-1] }}"
        "{% for call in m.tool_calls or [] %}{{ call | tojson }}{% endfor %}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    ),
    "llama3": (
        "{{- bos_token }}\n{%- for m in messages %}\n"
        "    {{- '<start>' + m['role'] + '\\n\\n' + m['content'] | trim + '<end>' }}\n"
        "{%- endfor %}\n{%- if add_generation_prompt %}{{ '<start>assistant\\n\\n' }}{% endif %}"
    ),
    # It renames the assistant, and insists on its order of turns.
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}"
        "<start>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<end>\n"
        "{% endfor %}{% if add_generation_prompt %}<start>model\n{% endif %}"
    ),
    "tagged": (
        "{% for m in messages %}<start>{% if m.role == 'assistant' %}\n"
        "{% generation %}{{ m.content }}{% endgeneration %}\n{% else %}{{ m.content }}{% endif %}"
        "<end>{% endfor %}"
    ),
}
_CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} "
    "{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
_TOOLS = "{% for tool in tools or [] %}<tool>{{ tool | tojson }}{% endfor %}"
# Templates with the habits of published ones, for reasoning, tools and roles.
HABITS = {
    # It shows reasoning only after the last question, and skips roles that it does not know.
    "thinker": _TOOLS
    + (
        "{% set ns = namespace(asked=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set ns.asked = loop.index %}{% endif %}{% endfor %}"
        "{% for m in messages %}{% if m.role in ['system', 'user', 'assistant', 'tool'] %}"
        "<start>{{ m.role }}\n{% if m.role == 'assistant' and loop.index > ns.asked %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content.split('</think>')[-1] }}"
        + _CALLS
        + "<end>{% endif %}{% endfor %}{% if add_generation_prompt %}<start>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    ),
    # It opens a thought for the model and cuts all finished ones. It keeps one system message,
    # and writes calls only in place of a null content, with arguments that are text already.
    "distilled": (
        "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
        "{% for m in messages %}{% if m.role in ['user', 'tool'] %}<start>Q{{ m.content }}"
        "{% elif m.role == 'assistant' %}<start>A{% if m.content is none %}"
        "{% for c in m.tool_calls %}{{ c.function.name + ':' + c.function.arguments }}{% endfor %}"
        "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}<end>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<start>A<think>\n{% endif %}"
    ),
    # It knows nothing of reasoning, trims, and drops the words of a turn that calls.
    "caller": _TOOLS
    + (
        "{% for m in messages %}<start>{{ m.role }}\n{% if 'tool_calls' in m %}"
        + _CALLS
        + "{% else %}{{ m.content | trim }}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    ),
    # It has no header for answers, and writes the system message only into an open question.
    "bracketed": _TOOLS
    + (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}"
        + _CALLS
        + "</s>{% elif m.role != 'system' %}[Q]{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }}{% endif %}{{ m.content }}[/Q]{% endif %}{% endfor %}"
    ),
}
CHAT = [
    {"role": "user", "content": "Say Aye"},
    {"role": "assistant", "content": "Aye "},
    {"role": "user", "content": "Aye <end>?"},
    {"role": "assistant", "content": "é"},
]


def write_tokenizer(folder, template="llama3"):
    """Its ids are the 256 bytes, and then SPECIAL. `<end>` is listed only in its config."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": i, "content": t, "special": True, **flags} for i, t in enumerate(SPECIAL, 256)]
    first, text = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    definition = {
        "version": "1.0",
        "added_tokens": added[:3],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, text],
            "pair": [first, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "added_tokens_decoder": {token.pop("id"): token for token in map(dict, added)},
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(
        '{"bos_token_id": 256, "eos_token_id": [257, 259]}'
    )
    (folder / "chat_template.jinja").write_text((TEMPLATES | HABITS).get(template, template))
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
