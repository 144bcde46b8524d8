"""Model families, as data: how each departs from Llama, and what transformers assumes of its config."""

from dataclasses import dataclass, field
from typing import Any, Literal

from treespec.core.layers import Activation

_ATTENTION = ("qkv", "attention_out")


@dataclass(frozen=True)
class Family:
    model_type: str
    defaults: dict[str, Any]  # for keys that config.json leaves out
    always_biased: tuple[str, ...] = ()
    bias_switches: dict[str, tuple[str, ...]] = field(default_factory=dict)  # config key -> the matrices it affects
    qk_norm: bool = False
    # Which layers have a window, unless the config lists them. The last three need `use_sliding_window`.
    slides: Literal["never", "always", "by_pattern", "if_switched_on", "from_a_layer", "if_unrotated"] = "never"
    activation: Activation = "silu"
    fused: tuple[Literal["qkv", "gate_up"], ...] = ()  # matrices that the checkpoint stacks
    scales_embeddings: bool = False  # by the square root of their width
    norm_offset: float = 0.0  # added to the weights of every norm
    post_norms: bool = False  # a norm after attention and after the MLP
    reads: tuple[str, ...] = ()  # the keys that other families refuse
    router: Literal["softmax", "grouped_sigmoid"] | None = None  # of its mixture of experts
    diffusion: bool = False
    renamed: dict[str, str] = field(default_factory=dict)  # parts of Llama's tensor names -> its own

    def own_name(self, tensor: str) -> str:
        for usual, own in self.renamed.items():
            tensor = tensor.replace(usual, own)
        return tensor


_LLAMA_BIASES = {"attention_bias": _ATTENTION, "mlp_bias": ("gate", "up", "down")}
_QWEN = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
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


def _gemma(model_type: str, defaults: dict[str, Any], qk_norm: bool, reads: tuple[str, ...]) -> Family:
    return Family(
        model_type,
        _GEMMA | defaults,
        bias_switches={"attention_bias": _ATTENTION},
        qk_norm=qk_norm,
        slides="by_pattern",
        activation="gelu",
        scales_embeddings=True,
        norm_offset=1.0,
        post_norms=True,
        reads=("query_pre_attn_scalar", "final_logit_softcapping", *reads),
    )


FAMILIES = {
    "LlamaForCausalLM": Family("llama", {"max_position_embeddings": 2048}, bias_switches=_LLAMA_BIASES),
    "MistralForCausalLM": Family(
        "mistral",
        {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
        slides="always",
    ),
    "Qwen2ForCausalLM": Family("qwen2", _QWEN, always_biased=("qkv",), slides="from_a_layer"),
    "Qwen3ForCausalLM": Family(
        "qwen3",
        {**_QWEN, "head_dim": 128},
        bias_switches={"attention_bias": _ATTENTION},
        qk_norm=True,
        slides="from_a_layer",
    ),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe",
        {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "sliding_window": 4096}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        bias_switches={"attention_bias": _ATTENTION},
        qk_norm=True,
        slides="if_switched_on",
        router="softmax",
    ),
    "Phi3ForCausalLM": Family(
        "phi3",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        slides="always",
        fused=("qkv", "gate_up"),
        reads=("partial_rotary_factor", "longrope"),
    ),
    "Gemma2ForCausalLM": _gemma(
        "gemma2",
        {"vocab_size": 256_000, "max_position_embeddings": 8192, "sliding_window_pattern": 2}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        qk_norm=False,
        reads=("attn_logit_softcapping",),
    ),
    "Gemma3ForCausalLM": _gemma(
        "gemma3_text",
        {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        qk_norm=True,
        reads=("rope_local_base_freq",),
    ),
    "SmolLM3ForCausalLM": Family(
        "smollm3",
        {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "tie_word_embeddings": True}
        | {"rope_theta": 2e6, "no_rope_layer_interval": 4},
        bias_switches=_LLAMA_BIASES,
        slides="if_unrotated",
        reads=("no_rope_layers",),
    ),
    "LLaDA2MoeModelLM": Family(
        "llada2_moe",
        {"max_position_embeddings": 16_384, "rope_theta": 600_000, "partial_rotary_factor": 0.5}
        | {"rms_norm_eps": 1e-6, "num_shared_experts": 0, "first_k_dense_replace": 0, "routed_scaling_factor": 1.0},
        qk_norm=True,
        fused=("qkv",),
        reads=("partial_rotary_factor", "is_causal"),
        router="grouped_sigmoid",
        diffusion=True,
        renamed={
            "embed_tokens": "word_embeddings",
            "self_attn.qkv_proj": "attention.query_key_value",
            "self_attn.o_proj": "attention.dense",
            "self_attn.q_norm": "attention.query_layernorm",
            "self_attn.k_norm": "attention.key_layernorm",
        },
    ),
}

# Models that also see images -> their text model, which alone is exported.
MULTIMODAL = {"Gemma3ForConditionalGeneration": "Gemma3ForCausalLM"}
