"""Writes a peer's logits. The arguments are the peer, its model, the token ids as JSON, and an .npy file."""

import json
import sys
from importlib import import_module

import numpy as np

if __name__ == "__main__":
    peer, model, text, output = sys.argv[1:]
    ids = json.loads(text)
    if peer == "llama":
        llama = import_module("llama_cpp").Llama(
            model, n_ctx=len(ids), n_batch=len(ids), logits_all=True, verbose=False
        )
        llama.eval(ids)
        np.save(output, llama.scores[: len(ids)])
    else:
        genai = import_module("onnxruntime_genai")
        loaded = genai.Model(model)
        parameters = genai.GeneratorParams(loaded)
        parameters.set_search_options(max_length=len(ids) + 1)
        generator = genai.Generator(loaded, parameters)
        generator.append_tokens(ids)
        np.save(output, generator.get_output("logits")[0])
