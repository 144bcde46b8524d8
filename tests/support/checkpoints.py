"""Tiny random checkpoints written by transformers, and ways to compare a bundle with them."""

import json
from contextlib import closing

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from byte_text import BOS, EOS, TEMPLATE, byte_tokenizer
from caches import cache_of
from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.utils.cpu_info import default_threads
from treespec_export.pipeline import export

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def make_checkpoint(folder, family="llama", dtype=torch.float32, shard_size="1GB", **changes):
    """Write a tiny random checkpoint with a byte tokenizer. `changes` override values of its config."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 258}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(
        family, **{**sizes, **heads, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None, **changes}
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # the default initialization, with zero biases and equal norms, would hide miswiring
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name and "gemma" not in family else 0, 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return write_byte_tokenizer(folder)


def write_byte_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def text_config(folder):
    values = json.loads((folder / "config.json").read_text())
    return values.get("text_config", values)


def edit_json(path, drop=(), **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(values | changes))


def write_checkpoint(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def quick_export(folder, precision="fp32", name="bundle", backends=("cpu",), **settings):
    """Export a checkpoint to a folder beside it, without a warm table."""
    return export(folder, folder.parent / name, precision=precision, backends=backends, warm_prompts=0, **settings)[0]


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def reference_logits(model, ids):
    with torch.inference_mode():
        return model(torch.tensor([ids])).logits[0].numpy()


def bundle_logits(bundle, ids, chunks=(7, 1, 20)):
    """Return the bundle's logits, computed in chunks of these sizes and then the rest, so that the KV cache is used."""
    logits = []
    with closing(CpuBackend(bundle, len(ids), threads=default_threads())) as backend:
        for size in (*chunks, len(ids)):
            if chunk := ids[len(logits) : len(logits) + size]:
                output = backend.forward(Batch.causal(chunk, len(logits)), cache_of(backend))
                cache_of(backend).commit(range(len(chunk)))
                logits += [output.full(row).copy() for row in range(len(chunk))]
    return np.array(logits)


def assert_matches_transformers(folder, tokens=64):
    ids = random_ids(tokens)
    bundle = quick_export(folder)
    np.testing.assert_allclose(bundle_logits(bundle, ids), reference_logits(reference_model(folder), ids), atol=2e-4)
    return bundle
