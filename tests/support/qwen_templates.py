"""A chat template with the rules of Qwen3.5's, 3.6's and 3.8's. Only its instructions are worded differently.

To run the tests on the published ones, set QWEN_TEMPLATES to a folder that has them as 3.5.jinja and so on.
"""

import os
from pathlib import Path

VERSIONS = ("3.5", "3.6", "3.8")
SPECIAL = ("<|im_start|>", "<|im_end|>")
ADDED = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

_EFFORT = (
    "{% if thinks %}{% set level = reasoning_effort | default('xhigh') %}"
    "{% set ns.notes = {'low': ['Be quick.'], 'medium': [], 'xhigh': ['Take your time.']}[level] %}"
    "{% if ns.notes is undefined %}{{ raise_exception('No such effort') }}{% endif %}{% endif %}"
)
_SYSTEM = (
    "{% set given = [messages[0].content | trim] if messages[0].role == 'system' else [] %}"
    "{% set parts = ns.notes + (['Tools: ' ~ tools | tojson] if tools else []) + given %}"
    "{% if parts %}<|im_start|>system\n{{ parts | select | join('\n\n') }}<|im_end|>\n{% endif %}"
)
_CALLS = (
    "{% for c in m.tool_calls or [] %}{{ '\n' if not loop.first else '\n\n' if answer }}"
    "<tool_call>\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value if AS_TEXT else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}"
)
_ASSISTANT = (
    "{% set has_field, text = m.reasoning_content is string, m.content | trim %}"
    "{% set pieces = text.split('</think>') if SPLITS and not has_field else [text] %}"
    "{% set answer = pieces[-1].lstrip('\n') %}"
    "{% set thought = m.reasoning_content if has_field else pieces[0].split('<think>')[-1] if pieces[1:] else '' %}"
    "<|im_start|>assistant\n{% if KEEPS or loop.index > ns.question %}"
    "<think>\n{{ thought | trim }}\n</think>\n\n{% endif %}{{ answer }}" + _CALLS + "<|im_end|>\n"
)
_TURNS = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' %}{% set ns.question = loop.index %}{% endif %}{% endfor %}"
    "{% if not ns.question or messages[1:] | selectattr('role', 'eq', 'system') | list %}"
    "{{ raise_exception('It needs a question, and system text comes first') }}{% endif %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}"
    + _ASSISTANT
    + "{% elif m.role == 'user' %}"
    "<|im_start|>user\n{{ m.content | trim }}<|im_end|>\n{% else %}"
    "{{ '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' }}"
    "\n<tool_response>\n{{ m.content | trim }}\n</tool_response>"
    "{{ '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}{% endif %}{% endfor %}"
)
_CUE = (
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{{ '' if thinks else '\n</think>\n\n' }}{% endif %}"
)


def own_template(version):
    start = "{% set ns = namespace(notes=[], question=0) %}{% set thinks = enable_thinking is not false %}"
    keeps = {"3.5": "false", "3.6": "preserve_thinking is true", "3.8": "preserve_thinking is not false"}[version]
    as_text = "value is string" + " or value is not iterable" * (version == "3.5")  # which prints True as Python does
    source = start + _EFFORT * (version == "3.8") + _SYSTEM + _TURNS + _CUE
    return source.replace("KEEPS", keeps).replace("AS_TEXT", as_text).replace("SPLITS", str(version != "3.8"))


def published_template(version):
    """Return None unless QWEN_TEMPLATES is set."""
    folder = os.environ.get("QWEN_TEMPLATES")
    return (Path(folder) / f"{version}.jinja").read_text() if folder else None


def qwen_template(version):
    return published_template(version) or own_template(version)
