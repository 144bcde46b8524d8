"""The options of a request. Each is declared once, as a field of `Options`.

The range checks, the commands' flags, the chat's `/set` and the server's fields are all derived from those fields. Only
`OptionArguments` repeats them, because type checkers cannot derive it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from treespec.core.option_specs import (
    OptionSpec,
    check_number,
    convert_logit_bias,
    convert_schema,
    convert_strings,
    convert_token_ids,
    convert_tools,
    copy_json,
)
from treespec.errors import InvalidRequestError, OptionError

MAX_BUDGET = 127
MAX_LOGPROBS = 20
MAX_BLOCK_LENGTH = 128
# In the order that `auto` tries them by default. Their specs are in backends/nvidia/registry.py, which --help must not
# import.
GPU_BACKENDS = ("cuda-native", "tensorrt", "tensorrt-rtx", "cuda")
BACKENDS = ("auto", *GPU_BACKENDS, "cpu")
# What `drafter` takes besides a name: the catalogue's choice, and no neural drafter at all.
AUTO_DRAFTER, NO_DRAFTER = "auto", "none"
NEURAL_RULES = ("ddtree", "dominotree", "dartree")  # the tree rules that need a neural drafter
TREE_RULES = ("auto", "off", "chain", "goose", "bastion", *NEURAL_RULES)
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


def _option(default: Any, kind: type, help: str = "", **spec: Any) -> Any:
    """Declare a field of `Options`. The arguments after `default` are those of `OptionSpec`."""
    metadata = {"spec": OptionSpec(kind, help, **spec)}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


@dataclass(frozen=True)
class Options:
    """The checked options of one request. Make them with `Options.of`."""

    tree: str = _option(
        "auto",
        str,
        "How tokens are drafted. It changes the speed, and the text only at near-ties.  [default: auto]",
        choices=TREE_RULES,
        is_causal=True,
    )
    budget: int | None = _option(
        None,
        int,
        f"Draft tokens in each round, 0 to {MAX_BUDGET}: the tree's size, or for chain, bastion and goose a cap.  "
        "[default: the rule's own, or from the latency profile]",
        range=(0, MAX_BUDGET),
        is_causal=True,
    )
    max_tokens: int | None = _option(
        None,
        int,
        "The longest reply. 0 only prefills. For a diffusion model, the canvas's length.  "
        "[default: until the context is full, or 512 for a diffusion model]",
        range=(0, math.inf),
        off=(-1,),
    )
    stop: tuple[str, ...] = _option(
        (), tuple, "End the reply before this text. May be repeated.", convert=convert_strings
    )
    system: str | None = _option(None, str, "System prompt for the chat template.")
    raw: bool = _option(False, bool)
    parse_special: bool = _option(
        False,
        bool,
        "Whether a special token's spelling in a message is that token, as it is in a raw prompt.  [default: off]",
    )
    continue_final_message: bool = _option(False, bool)
    add_generation_prompt: bool = _option(True, bool)
    think: bool | None = _option(
        None,
        bool,
        "Whether the model thinks before it answers.  [default: the template's, or a named block drafter's mode]",
    )
    reasoning_effort: str | None = _option(
        None,
        str,
        "How long a model with levels thinks. Each but none turns thinking on.  [default: the template's]",
        choices=("none", *EFFORTS),
    )

    temperature: float = _option(
        0.0, float, "0 is greedy. The sampling defaults are the checkpoint's.", range=(0, 100), group="sampling"
    )
    top_k: int = _option(
        0, int, "Sample among this many tokens. 0 is off.", range=(0, math.inf), group="sampling", off=(-1,)
    )
    top_p: float = _option(
        1.0, float, "Sample among the tokens that make up this probability. 1 is off.", range=(0, 1), group="sampling"
    )
    min_p: float = _option(
        0.0, float, "Drop tokens under this share of the likeliest. 0 is off.", range=(0, 1), group="sampling"
    )
    repetition_penalty: float = _option(
        1.0,
        float,
        "Above 1, discourages tokens of the prompt and the reply.",
        range=(0.01, 100),
        group="sampling",
        is_causal=True,
    )
    presence_penalty: float = _option(
        0.0, float, "-2 to 2, for each token already in the reply.", range=(-2, 2), group="sampling", is_causal=True
    )
    frequency_penalty: float = _option(
        0.0,
        float,
        "-2 to 2, for each time that a token is in the reply.",
        range=(-2, 2),
        group="sampling",
        is_causal=True,
    )
    seed: int | None = _option(
        None, int, "Makes sampling repeatable, whatever the tree.", range=(-(2**63), 2**64 - 1), group="sampling"
    )

    logit_bias: Mapping[int, float] | None = _option(None, dict, is_causal=True, convert=convert_logit_bias)
    allowed_token_ids: tuple[int, ...] = _option((), list, is_causal=True, convert=convert_token_ids)
    bad_words: tuple[str, ...] = _option((), list, is_causal=True, convert=convert_strings)
    min_tokens: int = _option(0, int, range=(0, math.inf), is_causal=True)
    thinking_budget: int | None = _option(None, int, range=(0, math.inf), is_causal=True, off=(-1,))
    stop_token_ids: tuple[int, ...] = _option((), list, convert=convert_token_ids)
    include_stop_str_in_output: bool = _option(False, bool)

    logprobs: int | None = _option(None, int, range=(0, MAX_LOGPROBS), is_causal=True)
    schema: Mapping[str, Any] | None = _option(
        None, dict, "Reply in JSON that fits this schema.", is_causal=True, convert=convert_schema
    )
    regex: str | None = _option(
        None, str, "Reply with text that matches this, from start to end.", is_causal=True, convert=copy_json
    )
    grammar: str | None = _option(None, str, is_causal=True, convert=copy_json)
    strict: bool | None = _option(None, bool)
    tools: tuple[Mapping[str, Any], ...] = _option((), list, convert=convert_tools)
    tool_choice: str = _option("auto", str)
    chat_template_kwargs: Mapping[str, Any] = _option({}, dict)

    refine: str = _option(
        "off",
        str,
        "A diffusion model corrects a draft, all at once or in windows of 64 tokens. Unlike a tree, "
        "this changes the text.  [default: off]",
        choices=("off", "global", "local"),
        group="diffusion",
    )
    refine_from: str | None = _option(
        None,
        str,
        "Who writes the draft.  [default: the drafter if there is one, and else self]",
        choices=("drafter", "self", "masks"),
        group="refining",
    )
    preset: str | None = _option(
        None,
        str,
        "For a diffusion model: how readily it fills and edits.  [default: quality, and speed for a draft]",
        choices=("quality", "speed"),
        group="diffusion",
    )
    block_length: int = _option(
        32,
        int,
        "Tokens that a diffusion model writes together.  [default: 32]",
        range=(1, MAX_BLOCK_LENGTH),
        group="diffusion",
    )
    threshold: float | None = _option(
        None, float, "The probability that fills a mask.  [default: the preset's]", range=(0, 1), group="diffusion"
    )
    editing_threshold: float | None = _option(
        None,
        float,
        "The probability that replaces a token. 0 is always, and 1 never.  [default: the preset's]",
        range=(0, 1),
        group="diffusion",
    )
    editing_passes: int | None = _option(
        None,
        int,
        "The most passes over a block that has no masks left.  [default: 16]",
        range=(0, 1000),
        group="diffusion",
    )
    refine_threshold: float = _option(
        0.5, float, "The editing threshold of refinement.  [default: 0.5]", range=(0, 1), group="refining"
    )
    refine_passes: int = _option(
        4, int, "The most passes over the draft, or over each window.  [default: 4]", range=(0, 1000), group="refining"
    )

    @property
    def must_call(self) -> bool:
        """Whether the reply must be a tool call."""
        return self.tool_choice not in ("auto", "none")

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar restricts the whole answer."""
        return self.must_call or any(each is not None for each in (self.schema, self.regex, self.grammar))

    @property
    def may_call(self) -> bool:
        """Whether the reply can be a tool call."""
        return bool(self.callable_tools) and self.regex is None and self.grammar is None

    @property
    def callable_tools(self) -> list[Mapping[str, Any]]:
        """The functions among which the reply may choose."""
        functions = [tool["function"] for tool in self.tools]
        if self.tool_choice in ("auto", "required"):
            return functions
        return [each for each in functions if self.must_call and each["name"] == self.tool_choice]

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> "Options":
        """Check and merge sets of options. Later sets win, and a value of None leaves an option as it is."""
        chosen: dict[str, Any] = {}
        alias = None  # the template variable `enable_thinking`, which is another way to set `think`
        for layer in layers:
            if unknown := [name for name in layer if name not in SPECS]:
                raise InvalidRequestError(f"There is no option {unknown[0]!r}. The options are {', '.join(SPECS)}.")
            off = [name for name, value in layer.items() if type(value) is int and value in SPECS[name].off]
            given = {name: value for name, value in layer.items() if value is not None and name not in off}
            chosen = {name: value for name, value in chosen.items() if name not in off}
            chosen |= {name: SPECS[name].check(name, value) for name, value in given.items()}
            if "reasoning_effort" in given and "think" not in given:
                chosen["think"], alias = given["reasoning_effort"] != "none", None
            if "chat_template_kwargs" in given:
                alias = chosen["chat_template_kwargs"].get("enable_thinking")
            elif "think" in given:
                alias = None  # a later set's own choice wins over an earlier set's variable
        if alias is not None:
            chosen["think"] = SPECS["think"].check("think", alias)
        if chosen.get("refine") == "off":  # so that one request can switch off a server's refinement, settings and all
            chosen = {name: value for name, value in chosen.items() if name not in REFINING_OPTIONS}
        options = cls(**chosen)
        options._refuse_conflicts()
        return options

    def require_kind(self, is_diffusion: bool) -> None:
        """Refuse any option that a model of this kind would have to ignore."""
        if is_diffusion and (name := self._first_changed(*CAUSAL_OPTIONS, *["tool_choice"] * self.must_call)):
            raise OptionError(
                name, "does not apply to a diffusion model, which does not write token by token. Drop it."
            )
        if not is_diffusion and (name := self._first_changed(*DIFFUSION_OPTIONS)):
            raise OptionError(name, "is for diffusion models, and this model is not one. Drop it.")
        if self.refine == "off" and (name := self._first_changed(*REFINING_OPTIONS)):
            raise OptionError(name, "needs refine to be global or local. Set that too.")

    def _first_changed(self, *names: str) -> str | None:
        """Return the first of these options that is not at its default."""
        return next((name for name in names if getattr(self, name) != getattr(Options, name)), None)

    def _refuse_conflicts(self) -> None:
        if self.refine_from == "masks" and not self.refine_passes:
            raise InvalidRequestError("Masks need at least one pass to become text. Raise refine-passes.")
        if self.raw and (self.system is not None or self.tools):
            raise InvalidRequestError(
                "A raw prompt skips the chat template, so it takes no system prompt or tools. Drop one."
            )
        if self.raw and self.continue_final_message:
            raise InvalidRequestError("A raw prompt has no messages, and is always continued. Drop one.")
        patterns = [name for name in ("regex", "grammar") if getattr(self, name) is not None]
        if patterns and (len(patterns) > 1 or self.schema is not None or self.must_call):
            raise InvalidRequestError(
                f"A {patterns[0]} describes the whole reply, so it excludes other formats and forced calls. Drop one."
            )
        names = [tool["function"]["name"] for tool in self.tools]
        if len(set(names)) < len(names):
            raise InvalidRequestError("Two tools have the same name. Rename one.")
        if self.must_call and self.tool_choice not in (["required", *names] if names else []):
            raise InvalidRequestError(
                f"tool_choice is {self.tool_choice!r:.80}, but no such tool is given. "
                "Pass tools, and choose auto, none, required or a tool's name."
            )


SPECS: dict[str, OptionSpec] = {each.name: each.metadata["spec"] for each in fields(Options)}
SAMPLING_OPTIONS = tuple(name for name, spec in SPECS.items() if spec.group == "sampling")
REFINING_OPTIONS = tuple(name for name, spec in SPECS.items() if spec.group == "refining")
DIFFUSION_OPTIONS = tuple(name for name, spec in SPECS.items() if spec.group in ("diffusion", "refining"))
CAUSAL_OPTIONS = tuple(name for name, spec in SPECS.items() if spec.is_causal)


class OptionArguments(TypedDict, total=False):
    """The keyword arguments of `generate`, `stream` and `chat`. None leaves an option at its default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    system: str | None
    raw: bool | None
    parse_special: bool | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    think: bool | None
    reasoning_effort: str | None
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
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    min_tokens: int | None
    thinking_budget: int | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    logprobs: int | None
    schema: Mapping[str, Any] | type[Any] | None
    regex: str | None
    grammar: str | None
    strict: bool | None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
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


def require_drafter_for(rule: str, has_drafter: bool) -> None:
    """Refuse a tree rule that needs a neural drafter, if the model has none."""
    if rule in NEURAL_RULES and not has_drafter:
        raise InvalidRequestError(
            f"The tree rule {rule!r} needs a neural drafter, and this model has none. "
            "Name one with --drafter, or choose auto."
        )


def choose_context(asked: int | None, default: int, model_limit: int) -> int:
    """Return the context to load a model with, refusing one that is beyond the model's limit."""
    if asked is None:
        return min(default, model_limit)
    return int(check_number("context", asked, int, 2, model_limit))
