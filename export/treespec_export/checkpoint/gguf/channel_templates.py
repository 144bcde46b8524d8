"""Chat templates for files of Gemma 4 and gpt-oss that have none, since Ollama writes their prompts in Go."""

_GEMMA_4 = r"""
{%- macro value(x, is_schema=false) %}
    {%- if x is string %}<|"|>{{ x }}<|"|>
    {%- elif x is mapping %}{{ '{' }}
        {%- for key, each in x | dictsort %}{{ key }}:
            {{- value(each | upper if is_schema and key == 'type' and each is string else each, is_schema) }}
            {{- ',' if not loop.last }}
        {%- endfor %}{{ '}' }}
    {%- elif x is sequence %}[{% for each in x %}{{ value(each, is_schema) }}{{ ',' if not loop.last }}{% endfor %}]
    {%- else %}{{ x | tojson }}
    {%- endif %}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- set state = namespace(is_open=false, calls=[]) %}
{{- bos_token }}
{%- if has_system or tools or enable_thinking %}
    {{- '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking) ~ (messages[0].content | trim if has_system) }}
    {%- for tool in tools or [] %}
        {%- set function = tool.function %}
        {%- set parameters = {'parameters': function.parameters} if function.parameters else {} %}
        {%- set shown = dict(parameters, description=function.description or '') %}
        {{- '<|tool>declaration:' ~ function.name ~ value(shown, true) ~ '<tool|>' }}
    {%- endfor %}
    {{- '<turn|>\n' }}
{%- endif %}
{%- for turn in messages if not (has_system and turn is sameas messages[0]) %}
    {%- if turn.role == 'tool' %}
        {%- set call = state.calls | selectattr('id', 'eq', turn.tool_call_id) | first %}
        {{- '<|tool_response>response:' ~ call.function.name ~ value({'value': turn.content}) ~ '<tool_response|>' }}
    {%- elif turn.role == 'assistant' %}
        {{- '<|turn>model\n' if not state.is_open }}
        {%- set state.is_open, state.calls = 'tool_calls' in turn, turn.tool_calls or [] %}
        {%- if state.is_open and turn.thinking and 'user' not in messages[-loop.revindex:] | map(attribute='role') %}
            {{- '<|channel>thought\n' ~ turn.thinking ~ '\n<channel|>' }}
        {%- endif %}
        {{- turn.content.split('<channel|>')[-1] | trim }}
        {%- for call in state.calls %}
            {{- '<|tool_call>call:' ~ call.function.name ~ value(call.function.arguments) ~ '<tool_call|>' }}
        {%- endfor %}
        {{- '<turn|>\n' if not state.is_open }}
    {%- else %}
        {{- ('<turn|>\n' if state.is_open) ~ '<|turn>' ~ turn.role ~ '\n' ~ turn.content | trim ~ '<turn|>\n' }}
        {%- set state.is_open = false %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and not state.is_open %}{{ '<|turn>model\n' }}NO_THINKING{% endif %}
"""
_EMPTY_THOUGHT = r"{{ '<|channel>thought\n<channel|>' if not enable_thinking }}"

HARMONY = r"""
{%- macro type_of(schema) %}
    {%- if schema is not mapping %}any
    {%- elif schema.enum %}{{ schema.enum | map('tojson') | join(' | ') }}
    {%- elif schema.anyOf %}{% for each in schema.anyOf %}{{ type_of(each) }}{{ ' | ' if not loop.last }}{% endfor %}
    {%- elif schema.type == 'array' %}{{ type_of(schema.get('items')) }}[]
    {%- elif schema.properties %}{{ '{\n' }}
        {%- for key, each in schema.properties | items %}
            {{- '// ' ~ each.description ~ '\n' if each.description }}
            {{- key ~ ('?' if key not in (schema.required or [])) ~ ': ' ~ type_of(each) ~ ',\n' }}
        {%- endfor %}{{ '}' }}
    {%- else %}
        {%- set names = [schema.type] if schema.type is string else schema.type or ['any'] %}
        {{- names | join(' | ') | replace('integer', 'number') }}
    {%- endif %}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- set state = namespace(name=none) %}
{{- '<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n' }}
{{- 'Knowledge cutoff: 2024-06\n' }}
{{- 'Current date: ' ~ strftime_now('%Y-%m-%d') ~ '\n\nReasoning: ' ~ (reasoning_effort or 'medium') ~ '\n\n' }}
{{- '# Valid channels: analysis, commentary, final. Channel must be included for every message.' }}
{{- ("\nCalls to these tools must go to the commentary channel: 'functions'." if tools) ~ '<|end|>' }}
{%- if has_system or tools %}
    {{- '<|start|>developer<|message|>' ~ ('# Instructions\n\n' ~ messages[0].content ~ '\n\n' if has_system) }}
    {{- '# Tools\n\n## functions\n\nnamespace functions {\n\n' if tools }}
    {%- for function in (tools or []) | map(attribute='function') %}
        {{- ('// ' ~ function.description ~ '\n' if function.description) ~ 'type ' ~ function.name ~ ' = (' }}
        {{- ('_: ' ~ type_of(function.parameters) if (function.parameters or {}).properties) ~ ') => any;\n\n' }}
    {%- endfor %}
    {{- ('} // namespace functions' if tools) ~ '<|end|>' }}
{%- endif %}
{%- for turn in messages if not (has_system and turn is sameas messages[0]) %}
    {%- if turn.tool_calls %}
        {%- set later = messages[-loop.revindex:] | selectattr('role', 'eq', 'assistant') %}
        {%- if turn.thinking and not later | rejectattr('tool_calls') | list %}
            {{- '<|start|>assistant<|channel|>analysis<|message|>' ~ turn.thinking ~ '<|end|>' }}
        {%- endif %}
        {{- '<|start|>assistant<|channel|>commentary<|message|>' ~ turn.content ~ '<|end|>' if turn.content }}
        {%- set function = turn.tool_calls[0].function %}
        {%- set state.name = 'functions.' ~ function.name %}
        {{- '<|start|>assistant to=' ~ state.name ~ '<|channel|>commentary json<|message|>' }}
        {{- function.arguments | tojson ~ '<|call|>' }}
    {%- elif turn.role == 'tool' %}
        {{- '<|start|>' + state.name + ' to=assistant<|channel|>commentary<|message|>' }}
        {{- turn.content | tojson ~ '<|end|>' }}
    {%- else %}
        {{- '<|start|>' ~ {'assistant': 'assistant<|channel|>final', 'system': 'developer'}.get(turn.role, turn.role) }}
        {{- '<|message|>' ~ turn.content ~ '<|end|>' }}
    {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}
"""


def gemma_4_template(has_empty_thought: bool) -> str:
    """Return Gemma 4's template. The sizes from 12B on begin a reply with an empty thought if thinking is off."""
    return _GEMMA_4.replace("NO_THINKING", _EMPTY_THOUGHT * has_empty_thought)
