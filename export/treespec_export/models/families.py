"""Model families, as data: how each differs from Llama, and the defaults that transformers gives its config."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from treespec.core.layers import SWIGLU_OAI_ALPHA, Activation

_ATTENTION = ("qkv", "attention_out")

# Which layers have a sliding window, if the config has no `layer_types`. With "by_pattern", all have one except every
# `sliding_window_pattern`-th layer. The last three rules apply only if the config sets `use_sliding_window`.
SlidingWindowRule = Literal[
    "never", "always", "by_pattern", "all_if_enabled", "after_max_window_layers", "layers_without_rope"
]
# How experts are chosen and weighted, as in Qwen3, Qwen3.5, LLaDA2, Gemma 4 and gpt-oss.
Router = Literal["softmax", "softmax_with_shared", "grouped_sigmoid", "softmax_beside_mlp", "softmax_with_biases"]


@dataclass(frozen=True)
class Family:
    """The traits that all checkpoints of one transformers architecture share. The fields default to Llama's."""

    model_type: str
    defaults: dict[str, Any]  # for keys that config.json leaves out
    always_biased: tuple[str, ...] = ()  # matrices that have a bias whatever the config says
    bias_flags: dict[str, tuple[str, ...]] = field(default_factory=dict)  # config key -> matrices that it gives a bias
    qk_norm: bool = False
    sliding_window_rule: SlidingWindowRule = "never"
    activation: Activation = "silu"
    fused: tuple[Literal["qkv", "gate_up"], ...] = ()  # matrices that the checkpoint stores as one tensor
    scales_embeddings: bool = False  # the embeddings are multiplied by sqrt(hidden_size)
    norm_offset: float = 0.0  # added to the weights of every norm
    post_norms: bool = False  # the outputs of attention and of the MLP have norms too
    supported_keys: tuple[str, ...] = ()  # config keys and rope types that this family implements and others do not
    supported_values: dict[str, tuple[object, ...]] = field(default_factory=dict)  # any other value is refused
    rope_by_layer_type: bool = False  # sliding layers have a rope of their own
    ends_with_full_attention: bool = False  # whatever the config says of the last layer
    scales_scores: bool = True  # attention's scores are divided by the square root of the head size
    value_norm: bool = False  # this and the next two are as in `AttentionSpec` and `LayerSpec`
    sinks: bool = False
    has_scalar: bool = False
    router: Router | None = None  # None without experts
    interleaves_experts: bool = False  # its experts have the fused layout of gpt-oss, which `ExpertStack` describes
    linear_attention: bool = False  # the config may give layers Gated DeltaNet in place of attention
    output_gate: bool = False  # q_proj also computes a gate for the attended values
    mtp: bool = False  # a checkpoint may hold an MTP head
    diffusion: bool = False
    tensor_renames: dict[str, str] = field(default_factory=dict)  # part of a Llama tensor name -> this family's

    def checkpoint_name(self, tensor: str) -> str:
        """Translate a tensor's name from Llama's convention to this family's."""
        for llama_part, own_part in self.tensor_renames.items():
            tensor = tensor.replace(llama_part, own_part)
        return tensor


_LLAMA_BIASES = {"attention_bias": _ATTENTION, "mlp_bias": ("gate", "up", "down")}
_QWEN = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3_5 = {
    "vocab_size": 248_320,
    "max_position_embeddings": 32_768,
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def _make_gemma_family(
    model_type: str, defaults: dict[str, Any], qk_norm: bool, supported_keys: tuple[str, ...]
) -> Family:
    return Family(
        model_type,
        _GEMMA | defaults,
        bias_flags={"attention_bias": _ATTENTION},
        qk_norm=qk_norm,
        rope_by_layer_type="rope_local_base_freq" in supported_keys,
        sliding_window_rule="by_pattern",
        activation="gelu",
        scales_embeddings=True,
        norm_offset=1.0,
        post_norms=True,
        supported_keys=("query_pre_attn_scalar", "final_logit_softcapping", *supported_keys),
    )


def _make_qwen3_5_family(model_type: str, defaults: dict[str, Any], has_experts: bool) -> Family:
    return Family(
        model_type,
        _QWEN3_5 | defaults,
        bias_flags={"attention_bias": (*_ATTENTION, "attention_gate")},
        qk_norm=True,
        norm_offset=1.0,
        supported_keys=("partial_rotary_factor",),
        router="softmax_with_shared" if has_experts else None,
        linear_attention=True,
        output_gate=True,
        mtp=True,
        tensor_renames={"shared_experts": "shared_expert"},
    )


_GEMMA4 = Family(
    "gemma4_text",
    _GEMMA
    | {"vocab_size": 262_144, "max_position_embeddings": 131_072, "num_hidden_layers": 30, "global_head_dim": 512}
    | {"sliding_window": 512, "sliding_window_pattern": 6}
    | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144}
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        }
    },
    bias_flags={"attention_bias": _ATTENTION},
    qk_norm=True,
    sliding_window_rule="by_pattern",
    activation="gelu",
    scales_embeddings=True,
    post_norms=True,
    supported_keys=("final_logit_softcapping", "per_layer_config", "hidden_size_per_layer_input", "proportional"),
    supported_values={"use_bidirectional_attention": (False, "vision"), "rope_scaling": ()},
    rope_by_layer_type=True,
    ends_with_full_attention=True,
    scales_scores=False,
    value_norm=True,
    has_scalar=True,
    router="softmax_beside_mlp",
    tensor_renames={"mlp.shared_experts": "mlp", "mlp.experts": "experts", "mlp.gate.": "router.proj."},
)

FAMILIES = {
    "LlamaForCausalLM": Family("llama", {"max_position_embeddings": 2048}, bias_flags=_LLAMA_BIASES),
    "MistralForCausalLM": Family(
        "mistral",
        {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
        sliding_window_rule="always",
    ),
    "Qwen2ForCausalLM": Family("qwen2", _QWEN, always_biased=("qkv",), sliding_window_rule="after_max_window_layers"),
    "Qwen3ForCausalLM": Family(
        "qwen3",
        {**_QWEN, "head_dim": 128},
        bias_flags={"attention_bias": _ATTENTION},
        qk_norm=True,
        sliding_window_rule="after_max_window_layers",
    ),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe",
        {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "sliding_window": 4096}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        bias_flags={"attention_bias": _ATTENTION},
        qk_norm=True,
        sliding_window_rule="all_if_enabled",
        router="softmax",
    ),
    "Qwen3_5ForCausalLM": _make_qwen3_5_family(
        "qwen3_5_text",
        {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32, "num_key_value_heads": 4},
        has_experts=False,
    ),
    "Qwen3_5MoeForCausalLM": _make_qwen3_5_family(
        "qwen3_5_moe_text",
        {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256}
        | {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        has_experts=True,
    ),
    "Phi3ForCausalLM": Family(
        "phi3",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        sliding_window_rule="always",
        fused=("qkv", "gate_up"),
        supported_keys=("partial_rotary_factor", "longrope"),
    ),
    "Gemma2ForCausalLM": _make_gemma_family(
        "gemma2",
        {"vocab_size": 256_000, "max_position_embeddings": 8192, "sliding_window_pattern": 2}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        qk_norm=False,
        supported_keys=("attn_logit_softcapping",),
    ),
    "Gemma3ForCausalLM": _make_gemma_family(
        "gemma3_text",
        {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        qk_norm=True,
        supported_keys=("rope_local_base_freq",),
    ),
    "Gemma4ForCausalLM": _GEMMA4,
    "Gemma4UnifiedForCausalLM": replace(
        _GEMMA4,
        model_type="gemma4_unified_text",
        defaults=_GEMMA4.defaults
        | {"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0},
        supported_values=_GEMMA4.supported_values | {"hidden_size_per_layer_input": (0,), "enable_moe_block": (False,)},
    ),
    "GptOssForCausalLM": Family(
        "gpt_oss",
        {"vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
        | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True}
        | {"sliding_window": 128, "sliding_window_pattern": 2, "max_position_embeddings": 131_072}
        | {"num_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0, "rms_norm_eps": 1e-5}
        | {
            "rope_theta": 150_000,
            "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False}
            | {"original_max_position_embeddings": 4096},
        },
        bias_flags={"attention_bias": _ATTENTION},
        sliding_window_rule="by_pattern",
        supported_values={"swiglu_alpha": (SWIGLU_OAI_ALPHA,)},
        sinks=True,
        router="softmax_with_biases",
        interleaves_experts=True,
        tensor_renames={"mlp.gate.": "mlp.router."},
    ),
    "SmolLM3ForCausalLM": Family(
        "smollm3",
        {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "tie_word_embeddings": True}
        | {"rope_theta": 2e6, "no_rope_layer_interval": 4},
        bias_flags=_LLAMA_BIASES,
        sliding_window_rule="layers_without_rope",
        supported_keys=("no_rope_layers",),
    ),
    "LLaDA2MoeModelLM": Family(
        "llada2_moe",
        {"max_position_embeddings": 16_384, "rope_theta": 600_000, "partial_rotary_factor": 0.5}
        | {"rms_norm_eps": 1e-6, "num_shared_experts": 0, "first_k_dense_replace": 0, "routed_scaling_factor": 1.0},
        qk_norm=True,
        fused=("qkv",),
        supported_keys=("partial_rotary_factor", "is_causal"),
        router="grouped_sigmoid",
        diffusion=True,
        tensor_renames={
            "embed_tokens": "word_embeddings",
            "self_attn.qkv_proj": "attention.query_key_value",
            "self_attn.o_proj": "attention.dense",
            "self_attn.q_norm": "attention.query_layernorm",
            "self_attn.k_norm": "attention.key_layernorm",
        },
    ),
}


class Multimodal(NamedTuple):
    """A model that also takes images or sound. Only its text model is exported."""

    model_type: str
    text_architecture: str


MULTIMODAL = {
    "Gemma3ForConditionalGeneration": Multimodal("gemma3", "Gemma3ForCausalLM"),
    "Gemma4ForConditionalGeneration": Multimodal("gemma4", "Gemma4ForCausalLM"),
    "Gemma4UnifiedForConditionalGeneration": Multimodal("gemma4_unified", "Gemma4UnifiedForCausalLM"),
    "Mistral3ForConditionalGeneration": Multimodal("mistral3", "MistralForCausalLM"),
    "Qwen3_5ForConditionalGeneration": Multimodal("qwen3_5", "Qwen3_5ForCausalLM"),
    "Qwen3_5MoeForConditionalGeneration": Multimodal("qwen3_5_moe", "Qwen3_5MoeForCausalLM"),
}
