"""Reading from a config which layers have linear attention, and its sizes."""

from treespec.bundle.schema import LinearLayers
from treespec.core.layers import LinearAttentionSpec
from treespec_cpu import MAX_CONV_KERNEL, STATE_DIM_STEP
from treespec_export.checkpoint.config import Config
from treespec_export.models.families import Family

# Keys that would change the arithmetic, with the values that are implemented.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "output_gate_type": ("swish", "silu"),  # the gate of linear attention's norm, and not that of full attention
    "attn_output_gate": (True,),
}
# What the kernels can hold.
_HEAD_DIMS = range(STATE_DIM_STEP, 257, STATE_DIM_STEP)
_CONV_KERNELS = range(2, MAX_CONV_KERNEL + 1)


def read_linear_layers(config: Config, family: Family, layers: int) -> tuple[LinearLayers | None, frozenset[int]]:
    """Return the number and sizes of the layers with linear attention, and which they are.

    Any `layer_types` must have been checked.
    """
    if not family.linear_attention:
        return None, frozenset()
    if unsupported := config.find_unsupported(_SUPPORTED_VALUES):
        config.refuse(unsupported, "Use a model without it.")
    if kinds := config.get(key := "layer_types"):
        linear = frozenset(layer for layer in range(layers) if kinds[layer] == "linear_attention")
    else:
        interval = config.count(key := "full_attention_interval")
        linear = frozenset(layer for layer in range(layers) if (layer + 1) % interval)
    if len(linear) == layers:
        config.refuse(key, "Use a model that has full attention in at least one layer.")
    return (LinearLayers(len(linear), _read_spec(config)) if linear else None), linear


def _read_spec(config: Config) -> LinearAttentionSpec:
    for key in ("linear_key_head_dim", "linear_value_head_dim"):
        if config.count(key) not in _HEAD_DIMS:
            config.refuse(key, f"Use a model in which it is a multiple of {_HEAD_DIMS.step}, up to {_HEAD_DIMS[-1]}.")
    if config.count(key := "linear_conv_kernel_dim") not in _CONV_KERNELS:
        config.refuse(key, f"Use a model in which it is from {_CONV_KERNELS[0]} to {_CONV_KERNELS[-1]}.")
    spec = LinearAttentionSpec(
        key_heads=config.count("linear_num_key_heads"),
        value_heads=config.count("linear_num_value_heads"),
        key_dim=config.count("linear_key_head_dim"),
        value_dim=config.count("linear_value_head_dim"),
        conv_kernel=config.count("linear_conv_kernel_dim"),
    )
    if spec.value_heads % spec.key_heads:
        config.reject("linear_num_key_heads", f"a divisor of linear_num_value_heads ({spec.value_heads})")
    return spec
