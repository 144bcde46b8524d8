"""The architectures of llama.cpp that treespec runs, and the refusal of GGUF files that hold something else."""

from treespec.errors import TreespecError
from treespec_export.checkpoint.gguf.model import GgufModel

DFLASH, EAGLE3, ASSISTANT = DRAFTERS = ("dflash", "eagle3", "gemma4-assistant")
# llama.cpp's name -> transformers' model_type. Mistral's models are converted to llama, with no sliding window.
MODEL_TYPES = {
    "llama": "llama",
    "mistral3": "mistral",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "phi3": "phi3",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    DFLASH: "qwen3",
    EAGLE3: "llama",
    ASSISTANT: "gemma4_text",
}
_OLLAMAS_NAMES = {"gptoss": "gpt-oss"}

_NAME_THE_MODEL = "Name the GGUF file of the model itself."
# general.type, or the architecture of a file from before that key -> what the file is, and the remedy.
_PROJECTOR = f"is a projector, which lets a model read images or sound. {_NAME_THE_MODEL}"
_OTHER_FILES = {
    "mmproj": _PROJECTOR,
    "projector": _PROJECTOR,
    "clip": _PROJECTOR,
    "imatrix": f"is an importance matrix, which only llama.cpp's quantiser uses. {_NAME_THE_MODEL}",
    "controlvector": f"is a control vector, which treespec does not apply. {_NAME_THE_MODEL}",
    "adapter": "is a LoRA adapter, which treespec does not merge from GGUF. Name the adapter's PEFT checkpoint, or a "
    "GGUF file into which it has been merged.",
}


def read_architecture_name(model: GgufModel) -> str:
    """Return one of the keys of `MODEL_TYPES`, or raise if the file does not hold a whole model of one."""
    metadata = model.metadata
    name = metadata.text("general.architecture")
    if other := _OTHER_FILES.get(metadata.text("general.type") or "") or _OTHER_FILES.get(name or ""):
        raise TreespecError(f"{model.origin} {other}")
    if not model.tensors:
        held = "only a vocabulary" if "tokenizer.ggml.tokens" in metadata.values else "only metadata"
        raise TreespecError(f"{model.origin} holds {held}, and no weights. {_NAME_THE_MODEL}")
    if [*model.tensors] == ["per_layer_token_embd.weight"]:
        raise TreespecError(f"{model.origin} holds only per-layer embeddings. Use a GGUF file of the whole model.")
    if name is None:
        metadata.reject("general.architecture", "the name of a language model's architecture")
    if (name := _OLLAMAS_NAMES.get(name, name)) not in MODEL_TYPES:
        supported = ", ".join(each for each in MODEL_TYPES if each not in DRAFTERS)
        metadata.refuse("general.architecture", f"The architectures of GGUF files are {supported}.")
    if any(".nextn." in each for each in model.tensors) and not any(
        each.startswith("blk.0.") for each in model.tensors
    ):
        raise TreespecError(f"{model.origin} holds only an MTP head, which cannot run alone. {_NAME_THE_MODEL}")
    if any(key.startswith("prism.hadamard.") for key in metadata.values):
        raise TreespecError(
            f"The weights of {model.origin} are rotated by a Hadamard transform, which treespec does not implement. "
            "Use another GGUF file of this model."
        )
    return name
