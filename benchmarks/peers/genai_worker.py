"""Answers prompts on a pipe with onnxruntime-genai. The argument is a JSON object of `serve`'s keywords."""

import json
import sys
import time

import onnxruntime_genai as genai


def serve(folder: str, speculation: dict[str, int], threads: int, max_tokens: int, end_ids: list[int]) -> None:
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    for line in sys.stdin:
        prompt, parameters = json.loads(line)[1], genai.GeneratorParams(model)
        parameters.set_search_options(do_sample=False, max_length=len(prompt) + max_tokens)
        if speculation:
            parameters.set_speculative_options(**speculation)
        generator, started = genai.Generator(model, parameters), time.perf_counter()
        generator.append_tokens(prompt)
        prefilled = time.perf_counter()  # the prefill includes the first token's forward pass
        while not generator.is_done():
            generator.generate_next_token()
        times = {"prefill_s": prefilled - started, "decode_s": time.perf_counter() - prefilled}
        ids = generator.get_sequence(0).tolist()[len(prompt) :]
        if len(ids) < max_tokens and not set(ids[-1:]) & set(end_ids):
            ids.append(end_ids[0])  # the sequence omits the end token, although it was computed
        passes = sum(map(generator.get_speculative_stats().get, ["target_forward_passes", "standard_fallback_steps"]))
        print(json.dumps({"token_ids": ids, "rounds": passes or len(ids) - 1, **times}), flush=True)


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
