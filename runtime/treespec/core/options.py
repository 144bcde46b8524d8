"""The options of one request, checked once for the command line and the API alike."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, TypedDict

from treespec.errors import OptionError, TreespecError

MAX_BUDGET = 127
MAX_LOGPROBS = 20
MAX_BLOCK_LENGTH = 128
# In auto's default order. Their specs are in backends/nvidia/registry.py, which --help must not import.
GPU_BACKENDS = ("cuda-native", "tensorrt", "tensorrt-rtx", "cuda")
BACKENDS = ("auto", *GPU_BACKENDS, "cpu")
NEURAL_RULES = ("ddtree", "dominotree", "dartree")  # that need a drafter
TREE_RULES = ("auto", "off", "chain", "goose", "bastion", *NEURAL_RULES)
CHOICES = {
    "preset": ("quality", "speed"),
    "refine": ("off", "global", "local"),
    "refine_from": ("drafter", "self", "masks"),
}
REFINING_OPTIONS = ("refine_from", "refine_threshold", "refine_passes")
DIFFUSION_OPTIONS = (
    "preset",
    "block_length",
    "threshold",
    "editing_threshold",
    "editing_passes",
    "refine",
    *REFINING_OPTIONS,
)

# Those that need a reply to be written from left to right.
CAUSAL_OPTIONS = (
    "tree",
    "budget",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logprobs",
    "schema",
    "regex",
)
_LONGEST_JSON = 1 << 20  # characters of a schema, a regex, all tools, or a template's variables
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


class OptionArguments(TypedDict, total=False):
    """The keyword arguments of `generate`, `stream` and `chat`. None leaves an option at its default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    system: str | None
    raw: bool | None
    think: bool | None
    tree: str | None
    budget: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logprobs: int | None
    schema: Mapping[str, Any] | None
    regex: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    preset: str | None
    block_length: int | None
    threshold: float | None
    editing_threshold: float | None
    editing_passes: int | None
    refine: str | None
    refine_from: str | None
    refine_threshold: float | None
    refine_passes: int | None


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    system: str | None = None
    raw: bool = False
    think: bool | None = None
    tree: str = "auto"
    budget: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    logprobs: int | None = None
    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    tools: tuple[Mapping[str, Any], ...] = ()
    tool_choice: str = "auto"
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    preset: str | None = None
    block_length: int = 32
    threshold: float | None = None  # these three override the preset
    editing_threshold: float | None = None
    editing_passes: int | None = None
    refine: str = "off"
    refine_from: str | None = None
    refine_threshold: float = 0.5
    refine_passes: int = 4

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def is_constrained(self) -> bool:
        return self.schema is not None or self.regex is not None or self.must_call

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> "Options":
        """Check and merge sets of options. Later ones win, and None is no choice."""
        known = [each.name for each in fields(cls)]
        chosen: dict[str, Any] = {}
        for layer in layers:
            for name, value in layer.items():
                if name not in known:
                    raise TreespecError(f"There is no option {name!r}. The options are {', '.join(known)}.")
                if value is not None:
                    chosen[name] = _checked(name, value)
        if (think := chosen.get("chat_template_kwargs", {}).get("enable_thinking")) is not None:
            chosen["think"] = _checked("think", think)
        if chosen.get("refine") == "off":  # which overrides the settings of an earlier layer's refinement
            chosen = {name: value for name, value in chosen.items() if name not in REFINING_OPTIONS}
        options = cls(**chosen)
        options._refuse_conflicts()
        return options

    def require_kind(self, is_diffusion: bool) -> None:
        """Refuse what a model of that kind would have to ignore."""
        if is_diffusion and (name := self._first_set(*CAUSAL_OPTIONS, *["tool_choice"] * self.must_call)):
            raise OptionError(
                name, "does not apply to a diffusion model, which does not write token by token. Drop it."
            )
        if not is_diffusion and (name := self._first_set(*DIFFUSION_OPTIONS)):
            raise OptionError(name, "is for diffusion models, and this is none. Drop it.")
        if self.refine == "off" and (name := self._first_set(*REFINING_OPTIONS)):
            raise OptionError(name, "needs refine to be global or local. Set that too.")

    def _first_set(self, *names: str) -> str | None:
        return next((name for name in names if getattr(self, name) != getattr(Options, name)), None)

    def _refuse_conflicts(self) -> None:
        if self.refine_from == "masks" and not self.refine_passes:
            raise TreespecError("Masks need at least one pass to become text. Raise refine-passes.")
        if self.raw and (self.system is not None or self.tools):
            raise TreespecError("A raw prompt skips the chat template, so it takes no system text or tools. Drop one.")
        if self.regex is not None and (self.schema is not None or self.tools):
            raise TreespecError("A regex describes the whole reply, so it goes with no schema or tools. Drop one.")
        names = [tool["function"]["name"] for tool in self.tools]
        if len(set(names)) < len(names):
            raise TreespecError("Two tools have the same name. Rename one.")
        if self.must_call and self.tool_choice not in (["required", *names] if names else []):
            raise TreespecError(
                f"tool_choice is {self.tool_choice!r:.80}, but no such tool is given. "
                "Pass tools, and choose auto, none, required or a tool's name."
            )


# Each number's type, lowest value and highest value.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "budget": (int, 0, MAX_BUDGET),
    "temperature": (float, 0, 100),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "seed": (int, -(2**63), 2**64 - 1),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "block_length": (int, 1, MAX_BLOCK_LENGTH),
    **dict.fromkeys(["threshold", "editing_threshold", "refine_threshold"], (float, 0, 1)),
    **dict.fromkeys(["editing_passes", "refine_passes"], (int, 0, 1000)),
}


def _checked(name: str, value: Any) -> object:
    if name in _RANGES:
        return check_number(name, value, *_RANGES[name])
    if name == "stop":
        stops = [value] if isinstance(value, str) else value
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
            raise TreespecError(f"stop must be one or more strings, none of them empty, not {value!r}.")
        return tuple(stops)
    if name in ("schema", "chat_template_kwargs"):
        return _plain_data(name, value, dict, "a dict")
    if name == "regex":
        return _plain_data(name, value, str, "a string")
    if name == "tools":
        return tuple(map(_checked_tool, _plain_data(name, value, list, "a list")))
    if name == "tree" and value not in TREE_RULES:
        raise TreespecError(f"The tree rule {value!r} is unknown. Choose one of {', '.join(TREE_RULES)}.")
    if name in CHOICES and value not in CHOICES[name]:
        raise OptionError(name, f"must be one of {', '.join(CHOICES[name])}, not {value!r:.60}.")
    kind, wanted = (bool, "True or False") if name in ("raw", "think") else (str, "a string")
    if not isinstance(value, kind):
        raise TreespecError(f"{name} must be {wanted}, not {value!r}.")
    return value


def _plain_data(name: str, value: object, kind: type, wanted: str) -> Any:
    """A copy, which later changes to the caller's cannot reach."""
    try:
        text = json.dumps(dict(value) if isinstance(value, Mapping) else value, allow_nan=False, ensure_ascii=False)
        copy = json.loads(text.encode())
    except (RecursionError, TypeError, ValueError) as error:
        raise TreespecError(f"{name} must be {wanted} that JSON can hold ({error}).") from None
    if not isinstance(copy, kind):
        raise TreespecError(f"{name} must be {wanted}, not {value!r:.60}.")
    if len(text) > _LONGEST_JSON:
        raise TreespecError(f"{name} is longer than the limit of {_LONGEST_JSON:,} characters. Shorten it.")
    return copy


def _checked_tool(tool: Any) -> Mapping[str, Any]:
    """In OpenAI's form, which templates expect, whether or not it came wrapped like that."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (function and isinstance(name, str) and _TOOL_NAME.fullmatch(name)):
        raise TreespecError(
            f"A tool needs a name of letters, digits, dots, dashes and underscores, unlike {tool!r:.80}."
        )
    parameters = {} if function.get("parameters") is None else function["parameters"]
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise TreespecError(f"The parameters of the tool {name} must be the JSON schema of an object, as a dict.")
    return {"type": "function", "function": function}


def check_number(name: str, value: Any, kind: type, lowest: float, highest: float = math.inf) -> Any:
    """Return `value` as a `kind`, which is int or float, or raise an error that states the range."""
    right_type = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not (right_type and lowest <= value <= highest):
        noun = "a whole number" if kind is int else "a number"
        span = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise OptionError(name, f"must be {noun} {span}, not {value!r}.")
    return kind(value)


def require_drafter_for(rule: str, has_drafter: bool) -> None:
    if rule in NEURAL_RULES and not has_drafter:
        raise TreespecError(
            f"The tree rule {rule!r} needs a block drafter or a small model, and this model has neither. "
            "Name one with --drafter, or choose auto."
        )


def choose_context(asked: int | None, default: int, model_limit: int) -> int:
    if asked is None:
        return min(default, model_limit)
    return int(check_number("context", asked, int, 2, model_limit))
