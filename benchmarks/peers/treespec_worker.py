"""Answers prompts on a pipe with treespec. The argument is a JSON pair: the keywords of `load` and of `generate`."""

import json
import sys

import treespec

if __name__ == "__main__":
    loading, options = json.loads(sys.argv[1])
    with treespec.load(**loading, backend="cpu") as model:
        for line in sys.stdin:
            model.reset()  # so that no reply profits from an earlier one
            reply = model.generate(json.loads(line)[0], think=False, seed=0, repetition_penalty=1, **options)
            times = {"decode_s": reply.decode_s, "prefill_s": reply.prefill_s}
            print(json.dumps({"token_ids": reply.token_ids, "rounds": len(reply.accepted), **times}), flush=True)
