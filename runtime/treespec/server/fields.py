"""The fields that clients send beyond their protocol's core: those of llama.cpp, vLLM, Ollama and others.

Each is obeyed, known to change nothing, or named in a warning. None is ignored silently.
"""

import re
from collections.abc import Mapping
from typing import Any

from treespec.core.option_specs import short_repr
from treespec.core.options import DIFFUSION_OPTIONS, SAMPLING_OPTIONS, SPECS
from treespec.engine.engine import LLMEngine
from treespec.errors import InvalidRequestError
from treespec.server.body import parse_json
from treespec.server.errors import ApiError

MAX_STOPS, MAX_STOP_LENGTH = 16, 256

_MAX_NAMED = 20  # the most ignored fields that a warning lists
_MAX_TEXT_BIAS_CHARACTERS = 20_000  # of the texts in llama.cpp's form of logit_bias, since each is tokenized

# These are options under their own names. A wrong value is refused.
_OPTIONS = (*SAMPLING_OPTIONS, *DIFFUSION_OPTIONS)
# These are options too, under their own names or others. One whose value has the wrong type or range gets a warning.
_SPELLINGS = {
    **dict.fromkeys(["max_completion_tokens", "n_predict", "num_predict"], "max_tokens"),
    **dict.fromkeys(["thinking_token_budget", "thinking_budget_tokens", "thinking_budget"], "thinking_budget"),
    **dict.fromkeys(["reasoning_budget", "reasoning_budget_tokens"], "thinking_budget"),
    **{name: name for name in ("allowed_token_ids", "bad_words", "min_tokens", "stop_token_ids")},
    "include_stop_str_in_output": "include_stop_str_in_output",
    "repeat_penalty": "repetition_penalty",
}
_CHAT_OPTIONS = ("add_generation_prompt", "continue_final_message", "parse_special")
_THINKING_FIELDS = ("reasoning_effort", "reasoning", "think", "thinking", "enable_thinking")
_SWITCHES = {
    **dict.fromkeys(["false", "0", "off", "no", "none", "disable", "disabled"], False),
    **dict.fromkeys(["true", "1", "on", "yes", "enable", "enabled", "adaptive"], True),
}
# Each spelling of a format, with what it holds.
_FORMATS = {
    **dict.fromkeys(["json_schema", "schema", "guided_json", "structured_outputs.json"], "schema"),
    **dict.fromkeys(["format", "structured_outputs.json_object"], "object or schema"),
    **dict.fromkeys(["guided_regex", "structured_outputs.regex"], "regex"),
    **dict.fromkeys(["guided_choice", "structured_outputs.choice"], "choices"),
    **dict.fromkeys(["grammar", "guided_grammar", "structured_outputs.grammar"], "grammar"),
}
# The values with which other servers switch something off, and what each is here. The options themselves take -1.
_OFF: dict[str, tuple[tuple[int, ...], object]] = {
    "seed": ((-1,), None),
    "temperature": ((-1,), 0.0),
    "repetition_penalty": ((0,), 1.0),
    "repeat_penalty": ((0,), 1.0),
    "num_predict": ((-2, 0), -1),
    "n_predict": ((-2,), -1),
}

# These are refused, unless they have one of the values that change nothing.
_REFUSED: dict[str, tuple[object, ...]] = {
    "n": (1,),  # on the routes that have no such field
    "best_of": (1,),
    "echo": (False,),
    "suffix": (),
    "functions": (),
    "modalities": (["text"],),
}
# These cannot change the reply's text. Some only tune a sampler that another field switches on.
_HARMLESS = frozenset(
    """
    user metadata store service_tier safety_identifier prediction prompt_cache_key prompt_cache_options
    prompt_cache_retention cache_prompt cache_salt id_slot n_cache_reuse n_keep n_discard timings_per_token
    return_progress sse_ping_interval backend_sampling priority request_id session_id stream_interval keep_alive
    num_keep num_batch num_gpu num_thread main_gpu use_mmap use_mlock numa low_vram mirostat_tau mirostat_eta
    dynatemp_exponent xtc_threshold dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers
    adaptive_decay length_penalty truncation_side guided_decoding_backend spaces_between_special_tokens
    cache_control client_metadata inference_geo speed reasoning.summary reasoning.generate_summary f16_kv
    """.split()  # noqa: SIM905
)
# Any other field gets a warning, unless it is empty or has one of its values here. False counts as 0.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "top_a", "min_keep"], (0,)),
    **dict.fromkeys(["n_probs", "n_indent", "post_sampling_probs", "return_tokens", "return_token_ids"], (0,)),
    **dict.fromkeys(["use_beam_search", "grammar_lazy", "penalize_newline", "raw", "verbose", "top_logprobs"], (0,)),
    **dict.fromkeys(["structured_outputs.json_object", "ignore_eos", "reasoning.exclude"], (0,)),
    **dict.fromkeys(["typical_p", "tfs_z", "n_cmpl", "cfg_scale", "skip_special_tokens"], (1,)),
    **dict.fromkeys(["top_n_sigma", "t_max_predict_ms"], (-1, 0)),
    **dict.fromkeys(["repeat_last_n", "adaptive_target"], (-1,)),
    "function_call": ("auto", "none"),
    "reasoning_format": ("auto", "deepseek"),
    "verbosity": ("medium",),
    "truncation": ("disabled",),
    **dict.fromkeys(["truncate", "shift"], (0,)),
}


class ExtraFields:
    """Translates one request's further fields into `options`. What cannot be translated ends up in `warnings`."""

    def __init__(self, fields: Mapping[str, Any], engine: LLMEngine, options: dict[str, Any]) -> None:
        """`options` are those of the protocol's own fields, which win over other spellings."""
        self.options = {name: value for name, value in options.items() if value is not None}
        self.warnings: list[str] = []
        self._engine = engine
        self._left = _given(fields)

    def translate(self, is_chat: bool) -> None:
        for name, neutral in _REFUSED.items():
            if self._left.pop(name, None) not in (None, "", [], *neutral):
                raise ApiError(
                    400, f"This route does not implement {name}. Leave it out.", "unsupported_parameter", name
                )
        for name in _OPTIONS:
            if name in self._left:
                self.options[name] = self._left.pop(name)
        self._take_ollama_options()
        for field, name in (_SPELLINGS | {name: name for name in _CHAT_OPTIONS * is_chat}).items():
            if field in self._left:
                self._offer(field, name, self._left.pop(field))
        if _as_switch(self._left.get("ignore_eos")) is not None and _as_switch(self._left.pop("ignore_eos")):
            self.options.pop("min_tokens", None)
            self._offer("ignore_eos", "min_tokens", self._engine.context)
        self._take_logit_bias()
        self._take_formats()
        if is_chat:
            self._take_thinking()
            if "documents" in self._left and self._engine.loaded.encoder.reads("documents"):
                self._add_template_variable("documents", self._left.pop("documents"))
        self._warn_of_the_rest()

    def _offer(self, field: str, name: str, value: object) -> None:
        """Set an option from another spelling of it, unless it is set already or cannot take the value."""
        if SPECS[name].type is bool and _as_switch(value) is not None:
            value = _as_switch(value)
        try:
            self._engine.resolve_options({name: value})
        except InvalidRequestError as error:
            self.warnings.append(f"{field} is ignored: {error}")
        else:
            if self.options.setdefault(name, value) != value:
                self.warnings.append(f"{field} is ignored, since another field sets the same.")

    def _take_ollama_options(self) -> None:
        if not isinstance(self._left.get("options"), dict):
            return
        for field, value in _given(self._left.pop("options")).items():
            name = _SPELLINGS.get(field, field)
            if value in ("", []):
                continue
            if name in (*SAMPLING_OPTIONS, "max_tokens") or (name == "stop" and _is_few_stops(value)):
                self._offer(f"options.{field}", name, value)
            elif name == "think":
                self._left.setdefault(name, value)
            elif not (field == "num_ctx" and type(value) is int and value <= self._engine.context):
                self._left[f"options.{field}"] = value

    def _take_logit_bias(self) -> None:
        """Take OpenAI's map of ids, or llama.cpp's forms: pairs, texts in place of ids, and false for a ban."""
        given = self._left.pop("logit_bias", {})
        pairs = list(given.items()) if isinstance(given, dict) else given
        if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ApiError(400, "logit_bias must map token ids to numbers. Correct it.", param="logit_bias")
        if len(pairs) > self._engine.loaded.bundle.manifest.text.token_count:
            raise ApiError(
                400, "logit_bias has more entries than the model has tokens. Shorten it.", param="logit_bias"
            )
        texts = {key for key, _ in pairs if isinstance(key, str) and not re.fullmatch(r"-?[0-9]+", key)}
        if sum(map(len, texts)) > _MAX_TEXT_BIAS_CHARACTERS:
            message = (
                f"logit_bias has more than the limit of {_MAX_TEXT_BIAS_CHARACTERS:,} characters of text. Use ids."
            )
            raise ApiError(400, message, param="logit_bias")
        encode = self._engine.loaded.tokenizer.encode
        ids = {text: encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids for text in texts}
        by_key = {key if isinstance(key, str) else short_repr(key): bias for key, bias in pairs}
        biases = {
            str(token): float("-inf") if bias is False else bias
            for key, bias in by_key.items()
            for token in ids.get(key, [key])
        }
        if biases:
            self.options["logit_bias"] = biases

    def _take_formats(self) -> None:
        """Take the first field that gives the reply's format."""
        if isinstance(self._left.get("structured_outputs"), dict):
            nested = self._left.pop("structured_outputs")
            self._left |= {f"structured_outputs.{key}": value for key, value in nested.items() if value is not None}
        is_lazy = bool(self._left.get("grammar_lazy"))  # such a grammar is only for what follows a trigger
        for field, kind in _FORMATS.items():
            if self._left.get(field) in (None, "", [], False) or (field == "grammar" and is_lazy):
                continue
            # These two words are so common that a client may mean something else by them.
            is_format = isinstance(self._left[field], dict) or (field, self._left[field]) == ("format", "json")
            if field in ("format", "schema") and not is_format:
                continue
            name, value = _read_format(field, kind, self._left.pop(field))
            must_call = self.options.get("tool_choice", "auto") not in ("auto", "none")
            if self.options.keys() & {"schema", "regex", "grammar"} or (must_call and name != "schema"):
                self.warnings.append(f"{field} is ignored, since another field sets the reply's format.")
            else:
                self.options[name] = value

    def _take_thinking(self) -> None:
        """Take whether and how hard the model thinks. Each field is a switch, a level, or an object with those."""
        for field in _THINKING_FIELDS:
            given = self._left.pop(field, None)
            for key, value in given.items() if isinstance(given, dict) else [("", given)]:
                name, switch = f"{field}.{key}".rstrip("."), _as_switch(value)
                if key in ("max_tokens", "budget_tokens"):
                    self._offer(name, "thinking_budget", value)
                elif key in ("", "enabled", "type", "effort") and isinstance(switch, bool):
                    self._switch_thinking(field, switch)
                elif key in ("", "effort") and value and isinstance(value, str):
                    self._switch_thinking(field, True, value)
                elif value is not None:
                    self._left[name] = value

    def _switch_thinking(self, field: str, is_on: bool, level: str | None = None) -> None:
        engine, reads = self._engine, self._engine.loaded.encoder.reads
        chosen = self.options.get("chat_template_kwargs", {}).get("enable_thinking"), self.options.get("think")
        if (not is_on) in chosen:
            self.warnings.append(f"{field} is ignored, since another field switches thinking.")
        elif not is_on:
            self.options["think"] = False
            if engine.can_think and not engine.is_diffusion:  # some models think whatever their template is told
                self.options["thinking_budget"] = 0
        elif not (engine.can_think or (level and reads("reasoning_effort"))):
            self.warnings.append(f"{field} is ignored, since this model cannot think.")
        else:
            if reads("enable_thinking") or engine.loaded.encoder.is_harmony:
                self.options["think"] = True
            if level and reads("reasoning_effort"):
                self._add_template_variable("reasoning_effort", nearest := engine.loaded.encoder.nearest_effort(level))
                if nearest != level:
                    self.warnings.append(f"{field} is taken as {nearest}, since this model has no level {level}.")
            elif level:
                self.warnings.append(f"{field} only switches thinking on or off, since this model has no levels.")

    def _add_template_variable(self, name: str, value: object) -> None:
        self.options["chat_template_kwargs"] = {name: value, **self.options.get("chat_template_kwargs", {})}

    def _warn_of_the_rest(self) -> None:
        ignored = [
            re.sub(r"[^\w.-]", "?", name[:60], flags=re.ASCII)
            for name, value in self._left.items()
            if (bare := name.removeprefix("options.")) not in _HARMLESS
            and value not in ("", [], {}, *_NEUTRAL.get(bare, ()))
        ]
        if ignored:
            names = ", ".join(ignored[:_MAX_NAMED] + ["and more"] * (len(ignored) > _MAX_NAMED))
            self.warnings.append(f"This server does not implement these fields, and ignores them: {names}.")


def _read_format(field: str, kind: str, value: object) -> tuple[str, object]:
    """Return the option, and its value, for a field that holds a format."""
    match kind, value:
        case "object or schema", "json" | True:
            return "schema", {"type": "object"}
        case "schema", str(text):
            return "schema", parse_json(text, field)
        case "schema", {"name": str(), "schema": dict(schema)}:  # wrapped as in OpenAI's response_format
            return "schema", schema
        case "grammar", {"type": "json" | "json_schema" | "regex" as nested, "value": held}:  # TGI's form
            return _read_format(field, "regex" if nested == "regex" else "schema", held)
        case "choices", list(choices) if all(isinstance(choice, str) for choice in choices):
            return "regex", "|".join(re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", choice) for choice in choices)
        case "choices", _:
            raise ApiError(400, f"{field} must be a list of strings. Correct it.", param=field)
    return (kind if kind in SPECS else "schema"), value


def _as_switch(value: object) -> bool | None:
    """Return whether a value says "on" or "off", in any usual spelling, or None if it says neither."""
    return _SWITCHES.get(str(value).lower()) if value in (0, 1) or isinstance(value, str) else None


def _is_few_stops(value: object) -> bool:
    stops = value if isinstance(value, list) else [value]
    return len(stops) <= MAX_STOPS and all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops)


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that are not null, with each spelling of "off" replaced."""
    return {
        name: _OFF[name][1] if name in _OFF and value in _OFF[name][0] else value
        for name, value in fields.items()
        if value is not None
    }
