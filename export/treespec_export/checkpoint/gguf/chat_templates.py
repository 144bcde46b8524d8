"""The chat templates of a GGUF file, and plain ones for files that rely on those of llama.cpp or Ollama."""

import re
from collections.abc import Collection

from treespec.errors import TreespecError
from treespec.text.chat_template import ChatTemplate
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.gguf.channel_templates import HARMONY, gemma_4_template

DEFAULT_KEY, TOOL_USE_KEY = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"


def _make_mistral_template(space: str, has_system_turn: bool, end_of_question: str = "[/INST]") -> str:
    system = f"[SYSTEM_PROMPT]{space}{{{{ turn.content }}}}[/SYSTEM_PROMPT]" * has_system_turn
    return (
        f"{{{{ bos_token }}}}{{% for turn in messages %}}{{% if turn.role == 'system' %}}{system}"
        f"{{% elif turn.role == 'assistant' %}}{space}{{{{ turn.content }}}}{{{{ eos_token }}}}"
        f"{{% else %}}[INST]{space}{{{{ turn.content }}}}{end_of_question}{{% endif %}}{{% endfor %}}"
    )


# By llama.cpp's names. Where a format has no system turn, the runtime moves that text into the first question.
_PLAIN_TEMPLATES = {
    "chatml": (
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "gemma": (
        "{{ bos_token }}{% for turn in messages if turn.role != 'system' %}"
        "<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}\n{{ turn.content }}<end_of_turn>\n"
        "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
    "mistral-v1": _make_mistral_template(" ", has_system_turn=False, end_of_question=" [/INST]"),
    "mistral-v3": _make_mistral_template(" ", has_system_turn=False),
    "mistral-v3-tekken": _make_mistral_template("", has_system_turn=False),
    "mistral-v7": _make_mistral_template(" ", has_system_turn=True),
    "mistral-v7-tekken": _make_mistral_template("", has_system_turn=True),
}
_FORMATS_BY_STOP = {"<end_of_turn>": "gemma", "<|im_end|>": "chatml"}


def read_template(metadata: Config, key: str) -> str | None:
    """Return the source of one of the file's templates. A file may instead name one of llama.cpp's."""
    if not isinstance(source := metadata.get(key, ""), str):
        metadata.reject(key, "a string")
    if re.fullmatch(r"[\w.-]*", source):
        return _PLAIN_TEMPLATES.get(source)
    try:
        ChatTemplate(source, {})
    except TreespecError as error:
        problem = str(error).rpartition(". ")[0]  # without the remedy, which is to edit it
        raise TreespecError(
            f"{metadata.origin} cannot be used. {problem}. Use another GGUF file of this model."
        ) from None
    return source


def infer_template(metadata: Config, stops: Collection[str], added: Collection[str]) -> str | None:
    """Return a template for a file that has none, from the tokens at which Ollama stops it, or from its added ones.

    Ollama keeps its templates beside the file, in Go's syntax. Mistral Small 3.1's converter found none to copy.
    """
    if "<|return|>" in added and "<|channel|>" in added:
        return HARMONY
    if "<turn|>" in added and "<channel|>" in added:
        return gemma_4_template(has_empty_thought=not metadata.get("gemma4.embedding_length_per_layer_input"))
    if name := next((name for stop, name in _FORMATS_BY_STOP.items() if stop in stops), None):
        return _PLAIN_TEMPLATES[name]
    is_mistral_small = "[SYSTEM_PROMPT]" in added and metadata.get("tokenizer.ggml.model") == "gpt2"
    return _PLAIN_TEMPLATES["mistral-v7-tekken"] if is_mistral_small else None


def begin_with_bos(source: str | None, bos: str | None) -> str | None:
    """Make a template begin with the token `bos`, unless it writes that itself.

    llama.cpp adds the token to every prompt, so tools such as Unsloth take it out of the template.
    """
    if not source or not bos or "bos_token" in source or bos in source:
        return source
    return "{{ bos_token }}{# the file has add_bos_token #}\n" + source  # Jinja drops a line break after a comment
