"""Estimating whether a distilled drafter will beat the one that `--drafter auto` would choose."""

from dataclasses import replace
from typing import Any

import numpy as np

from treespec.backends.nvidia.startup.support import survey_machine
from treespec.bundle.catalogue import find_drafters
from treespec.bundle.drafter_costs import Target
from treespec.bundle.places import locate
from treespec.bundle.schema import Manifest, ModelDims

# The chance that a draft token is accepted. SmolLM2-135M guesses 70% of SmolLM3-3B's tokens, and 0.8 gives a chain the
# five tokens a round that lie within what is reported for published block drafters. EAGLE-3 is reported to give two,
# and Gemma's assistant is assumed to guess as well as a draft model.
_ACCEPTANCE = {"model": 0.7, "block": 0.8, "eagle3": 0.55, "assistant": 0.7}
_DEPTH = {"model": 8, "block": 15, "eagle3": 8, "assistant": 8}
# What each further token adds to a pass. On two cores, 8 tokens take 1.8 times as long as one. A GPU's is an estimate.
_CPU_TOKEN_COST, _GPU_TOKEN_COST = 0.11, 0.01


def compare_with_catalogue(model: str, manifest: Manifest, config: dict[str, Any], tokens_per_round: float) -> str:
    """Return sentences that compare a drafter, given its config and its held-out chain, with the catalogue's."""
    support = survey_machine()
    free_video_memory = support.gpu.free_memory if support.gpu and support.usable else None
    target = Target.of(replace(manifest, precision="int4", tensors={}), None, free_video_memory)
    sizes = {"layers": config["num_hidden_layers"], "intermediate": config["intermediate_size"]}
    dims = replace(manifest.shape, **sizes, experts=None, linear=None, groups=None, per_layer_width=None)
    depth = config["block_size"] - ("projector_type" not in config["dflash_config"])
    own = _estimate_speedup(target, dims, _acceptance_of(tokens_per_round, depth), depth, "block")
    where = f"An estimate for chains on this {'GPU' if target.is_on_gpu else 'CPU'}, from acceptance and sizes"
    summary = f"{where}: this drafter gives {own:.1f} times plain decoding's speed"
    advice = "`treespec bench` measures it."
    rival = next(filter(target.promises_gain, find_drafters(locate(model), target.manifest)), None)
    if rival is None:
        return f"{summary}. The catalogue has no drafter for this model here. {advice}"
    other = _estimate_speedup(target, rival.dims, _ACCEPTANCE[rival.kind], _DEPTH[rival.kind], rival.kind)
    verdict = "likely" if own > other else "unlikely"
    return f"{summary}, and the catalogue's {rival.name} {other:.1f} times. So it is {verdict} to beat that. {advice}"


def _chain_length(acceptance: float, depth: int) -> float:
    """Return a chain's tokens a round, if each draft token has the same chance of being accepted."""
    return sum(acceptance**index for index in range(depth + 1))


def _acceptance_of(tokens_per_round: float, depth: int) -> float:
    """Invert `_chain_length`."""
    chances = np.linspace(0, 1, 101)
    return float(np.interp(tokens_per_round, [_chain_length(each, depth) for each in chances], chances))


def _estimate_speedup(target: Target, drafter: ModelDims, acceptance: float, max_depth: int, kind: str) -> float:
    """Return the speed of a chain of the best depth, against plain decoding."""
    share = target.pass_share(drafter, "int4", is_paired=kind != "model")

    def round_cost(depth: int) -> float:
        verifying = 1 + depth * (_GPU_TOKEN_COST if target.is_on_gpu else _CPU_TOKEN_COST)
        return verifying + share * (verifying if kind == "block" else depth)

    return max(_chain_length(acceptance, depth) / round_cost(depth) for depth in range(1, max_depth + 1))
