"""Small chat templates with the rules of the published ones: what they refuse, drop, and write for a call."""

_ALTERNATES = (
    "{% set ns = namespace(at=0) %}{% for m in rest if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role not in ('user', 'assistant') or (m.role == 'user') != (ns.at is even) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% set ns.at = ns.at + 1 %}{% endfor %}"
)
_FIRST_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% set rest = messages if system is none else messages[1:] %}"
)
_CUE = "{% if add_generation_prompt %}[assistant]{% endif %}"
_TURNS = "{% for m in rest %}[{{ m.role }}]{{ m.content | trim }}\n{% endfor %}"
_NINE = "{% if ID | length != 9 %}{{ raise_exception('Ids have 9 characters') }}{% endif %}"


def _with_calls(call, before="", after=""):
    """A template that takes any conversation, and writes each call `c` as `call` does."""
    return (
        "{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{after}{{% endif %}}"
        "{% endfor %}" + _CUE
    )


def _mistral(call, before="", after=""):
    """As Nemo's, it shows the system prompt only in a user's turn that comes last."""
    return (
        _FIRST_SYSTEM + _ALTERNATES + "{% for m in rest %}{% if m.role == 'user' %}"
        "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
        "[user]{% if loop.last and system %}{{ system }}\n\n{% endif %}{{ m.content }}"
        f"{{% elif m.tool_calls %}}[assistant]{before}{{% for c in m.tool_calls %}}"
        + _NINE.replace("ID", "c.id")
        + f"{call}{{% endfor %}}{after}"
        "{% elif m.role == 'tool' %}"
        + _NINE.replace("ID", "m.tool_call_id")
        + "[tool {{ m.tool_call_id }}]{{ m.content }}"
        "{% elif not m.content %}{{ raise_exception('Empty turn') }}"
        "{% else %}[assistant]{{ m.content }}{% endif %}{% endfor %}" + _CUE
    )


GEMMA_2 = "{% set rest = messages %}" + _ALTERNATES + _TURNS + _CUE
GEMMA_3 = _FIRST_SYSTEM + _ALTERNATES + "{{ system or '' }}" + _TURNS + _CUE
FIRST_SYSTEM_ONLY = (
    _FIRST_SYSTEM
    + "[system]{{ system or '' }}{% set rest = rest | rejectattr('role', 'eq', 'system') %}"
    + _TURNS
    + _CUE
)
LAST_SYSTEM_ONLY = (
    "[system]{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
    "{% set rest = messages | rejectattr('role', 'eq', 'system') %}" + _TURNS + _CUE
)
HERMES = _with_calls("<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
QWEN_XML = _with_calls(
    "<tool_call>\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>"
)
LLAMA = _with_calls(
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
    before="{% if m.tool_calls | length > 1 %}{{ raise_exception('Only single tool-calls') }}{% endif %}",
)
LLAMA_FUNCTION = _with_calls("<function={{ c.function.name }}>{{ c.function.arguments | tojson }}</function>")
NEMO = _mistral("{{ c.function | tojson }}{{ ', ' if not loop.last }}", "[TOOL_CALLS][", "]")
MISTRAL = _mistral("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}")
MISTRAL_WITH_IDS = _mistral(
    "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}"
)
PHI = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}{% endfor %}" + _CUE
)
PHI_FUNCTOOLS = _with_calls("{{ c.function | tojson }}{{ ', ' if not loop.last }}", "functools[", "]")

ALL = {name: source for name, source in dict(vars()).items() if name.isupper() and not name.startswith("_")}
