"""Scripted models that speak as Gemma 4 and gpt-oss do, with small templates that have the published ones' rules."""

from byte_text import EOS, byte_tokenizer
from scripted import replying_model

GEMMA_TAGS = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
]
HARMONY_TAGS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]

_GEMMA_START = (
    "{% macro v(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}{% for k in x | sort %}"
    "{{ k }}:{{ v(x[k]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}{% else %}{{ x | tojson }}{% endif %}"
    "{% endmacro %}{{ '<|think|>' if enable_thinking }}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
)
_GEMMA_CALLS = (
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ v(c.function.arguments) }}<tool_call|>"
    "{% endfor %}"
)
# Results belong to the turn of their calls, and any text beside the calls comes after them and closes it.
GEMMA = (
    _GEMMA_START + "{% for m in messages %}{% if m.role != 'tool' %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}:{% endif %}"
    "{% if m.tool_calls and m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
    + _GEMMA_CALLS
    + "{% for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}"
    "<|tool_response>{{ c.function.name }}={{ r.content }}<tool_response|>{% endfor %}{% endfor %}"
    "{{ m.content.split('<channel|>')[-1] }}{{ '<turn|>' if m.content or not m.tool_calls }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{% if messages[-1].role != 'tool' %}<|turn>assistant:"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}"
    "{% elif enable_thinking %}{{ '<|channel>thought\n' }}{% endif %}{% endif %}"
)
# It knows results only in a field of the calls' message.
FIRST_GEMMA = (
    _GEMMA_START + "{% for m in messages %}<|turn>{{ m.role }}:" + _GEMMA_CALLS + "{% for r in m.tool_responses %}"
    "<|tool_response>{{ r.name }}={{ r.response }}<tool_response|>{% endfor %}"
    "{{ m.content }}{{ '<turn|>' if m.content or not m.tool_responses }}{% endfor %}"
    "{{ '<|turn>assistant:' if add_generation_prompt and not messages[-1].tool_responses }}"
)
# It shows a message's first call alone, and refuses both text and thinking beside that.
HARMONY = (
    "<|start|>system<|message|>{{ reasoning_effort or 'medium' }}"
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}<|end|>{% set ns = namespace() %}"
    "{% for m in messages %}{% if 'thinking' in m and '<|channel|>' in m.thinking or '<|channel|>' in m.content %}"
    "{{ raise_exception('Tags') }}{% elif m.tool_calls %}{{ raise_exception('Both') if m.content and m.thinking }}"
    "{% if m.content or m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "{% endif %}{% set ns.f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ ns.f.name }}"
    "<|channel|>commentary json<|message|>{{ ns.f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ ns.f.name }}<|message|>{{ m.content }}<|end|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)

NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))


def gemma_model(reply, template=GEMMA, are_special=True, **settings):
    """In a GGUF file the tags may be ordinary tokens."""
    special = ["<|turn>", "<turn|>", "<|think|>", *GEMMA_TAGS * are_special]
    return _model(reply, template, special, GEMMA_TAGS * (not are_special), **settings)


def harmony_model(reply, template=HARMONY, are_special=True, **settings):
    return _model(reply, template, HARMONY_TAGS * are_special, HARMONY_TAGS * (not are_special), **settings)


def _model(reply, template, special, added, otherwise=None, **settings):
    """A model that tries to say `reply`, or `reply(the prompt's text)`. Once made to stray, its logits are random."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(added)

    def wanted_after(prompt):
        text = reply(tokenizer.decode(list(prompt), skip_special_tokens=False)) if callable(reply) else reply
        return [*tokenizer.encode(text).ids, EOS]

    return replying_model(tokenizer, wanted_after, otherwise, template=template, **settings)
