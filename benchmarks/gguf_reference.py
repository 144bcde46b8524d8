"""The logits that transformers computes in fp32 from a GGUF file's own weights. It shares no code with the import."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from treespec.errors import TreespecError
from treespec.utils.arrays import Floats

_INTERLEAVES_ROTARY_PAIRS = {"llama": True, "smollm3": True, "qwen2": False, "qwen3": False}


def dequantized_logits(file: Path, checkpoint: Path, ids: list[int]) -> Floats:
    """Return a row for each token. Only the config is taken from `checkpoint`, the file's original.

    A module holds its weights only while it runs, so the memory needed is about that of the largest matrix.
    """
    import torch
    import transformers

    reader, config = gguf.GGUFReader(file), transformers.AutoConfig.from_pretrained(checkpoint)
    if (architecture := reader.fields["general.architecture"].contents()) not in _INTERLEAVES_ROTARY_PAIRS:
        raise TreespecError(f"There is no reference for {architecture}. Pass --no-quality.")
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    (kind,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    tensors.setdefault("output.weight", tensors["token_embd.weight"])
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}

    def read(stem: str, module: Any) -> Iterator[tuple[str, Floats]]:
        for name, _ in module.named_parameters(recurse=False):
            tensor = tensors[f"{stem}.{name}"]
            values = np.require(gguf.dequantize(tensor.data, tensor.tensor_type), requirements="W")
            if _INTERLEAVES_ROTARY_PAIRS[architecture] and (count := heads.get(stem.rpartition(".")[2])):
                values = values.reshape(count, -1, 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            yield name, values

    def fill(stem: str, module: Any, _: object) -> None:
        module.load_state_dict({name: torch.from_numpy(values) for name, values in read(stem, module)}, assign=True)

    def empty(module: Any, *_: object) -> None:
        module.to("meta")

    for path, module in model.named_modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(partial(fill, str(names.get_name(path))))
            module.register_forward_hook(empty)
    with torch.no_grad():
        logits: Floats = model.eval()(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    return logits
