"""Reading the settings of a mixture of experts from a config."""

from dataclasses import dataclass

from treespec.bundle.schema import Experts
from treespec_cpu import BLOCK, MAX_EXPERTS
from treespec_export.checkpoint.config import Config
from treespec_export.models.families import Family

SHARED_WIDTH = "shared_expert_intermediate_size"
# Keys of LLaDA2 that would change the arithmetic, with the values that are implemented.
_SUPPORTED_VALUES = {"score_function": "sigmoid", "use_bias": False, "use_qkv_bias": False, "norm_head": False}
_SUPPORTED_VALUES |= {"use_qk_norm": True, "use_sliding_window": False}


@dataclass(frozen=True)
class Routing:
    """How a token's experts are chosen and weighted. The sizes are in `ModelDims.experts`."""

    layers: frozenset[int]  # the layers that have experts; the others have an ordinary MLP
    unpadded_width: int  # an expert's intermediate size in the checkpoint
    normalize: bool  # the chosen experts' weights are scaled to sum to one
    sigmoid: bool = False  # sigmoid instead of softmax, with a bias that affects the choice but not the weights
    groups: int = 1
    kept_groups: int = 1  # experts are chosen only from this many of the best groups
    scale: float = 1.0
    shared_gate: bool = False  # the shared expert has a gate of its own
    swiglu_limit: float = 0.0  # this and the rest are as in `MoeSpec`
    has_biases: bool = False
    own_norms: bool = False


def read_experts(config: Config, family: Family, layers: int) -> tuple[Experts, Routing] | tuple[None, None]:
    """Return the experts' sizes and their routing, or two Nones for a dense model."""
    is_beside_mlp = family.router == "softmax_beside_mlp"
    if family.router is None or (is_beside_mlp and not config.flag("enable_moe_block")):
        return None, None
    count = config.count("num_local_experts" if config.get("num_local_experts") else "num_experts")
    chosen = config.count(chosen_key := "top_k_experts" if is_beside_mlp else "num_experts_per_tok")
    width = config.count("intermediate_size" if family.router == "softmax_with_biases" else "moe_intermediate_size")
    if count > MAX_EXPERTS:
        config.reject("num_experts", f"at most {MAX_EXPERTS}")
    if family.router == "softmax":
        routing, shared = _read_softmax_routing(config, layers, width), 0
    elif family.router == "softmax_with_shared":
        routing, shared = _read_routing_with_shared(config, layers, width), config.count(SHARED_WIDTH)
    elif is_beside_mlp:
        routing = Routing(frozenset(range(layers)), width, normalize=True, own_norms=True)
        shared = config.count("intermediate_size")
    elif family.router == "softmax_with_biases":
        # The softmax of the best scores equals the best of the softmax, normalized.
        limit, shared = config.positive("swiglu_limit"), 0
        routing = Routing(frozenset(range(layers)), width, normalize=True, swiglu_limit=limit, has_biases=True)
    else:
        routing = _read_grouped_routing(config, layers, width, count)
        shared = config.count("num_shared_experts", 0, 0) * width
    if chosen > (eligible := count // routing.groups * routing.kept_groups):
        config.reject(chosen_key, f"at most {eligible}")
    # Padding with zeros changes no result, and lets experts of any width be quantized.
    padded = -(-width // BLOCK) * BLOCK
    experts = Experts(len(routing.layers), count, chosen, padded, shared)
    return (experts, routing) if routing.layers else (None, None)


def _read_softmax_routing(config: Config, layers: int, width: int) -> Routing:
    dense, step = config.get("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    if not isinstance(dense, list):
        config.reject("mlp_only_layers", "a list of layers")
    sparse = frozenset(layer for layer in range(layers) if layer not in dense and (layer + 1) % step == 0)
    return Routing(sparse, width, config.flag("norm_topk_prob"))


def _read_routing_with_shared(config: Config, layers: int, width: int) -> Routing:
    """Read Qwen3.5's routing. transformers ignores the keys below, so a model that sets one is some other model."""
    for key, value in {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True}.items():
        if config.get(key, value) != value:
            config.refuse(key, "Use a model without it.")
    return Routing(frozenset(range(layers)), width, normalize=True, shared_gate=True)


def _read_grouped_routing(config: Config, layers: int, width: int, count: int) -> Routing:
    for key, value in _SUPPORTED_VALUES.items():
        if config.get(key, value) != value:
            config.refuse(key, "Use a model without it.")
    groups, kept = config.count("n_group"), config.count("topk_group")
    if count % groups or count < 2 * groups:
        config.reject("n_group", "a divisor of num_experts that leaves at least two in each group")
    if kept > groups:
        config.reject("topk_group", "at most n_group")
    if (first := config.count("first_k_dense_replace", 0, minimum=0)) >= layers:
        config.reject("first_k_dense_replace", "below num_hidden_layers")
    normalize = config.count("num_experts_per_tok") > 1  # the authors' code never reads norm_topk_prob
    scale = config.positive("routed_scaling_factor", 1.0)
    return Routing(frozenset(range(first, layers)), width, normalize, True, groups, kept, scale)
