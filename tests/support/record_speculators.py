"""Record tests/data/speculators.npz with speculators' own classes. tests/data/README.md gives the command."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from checkpoints import random_ids, reference_model
from eagle_checkpoints import layer_inputs, make_deep_target
from gemma4_checkpoints import make_gemma4
from speculator_checkpoints import TAPS, VARIANTS, make_speculator

RECORDED = Path(__file__).parents[1] / "data" / "speculators.npz"
LENGTHS = (6, 40)  # of texts within and beyond the window
FOR_GEMMA = VARIANTS["dspark"] | {TAPS: [0, 2, 5]}


class Speculator:
    """Runs the forward pass that speculators trains, with one anchor."""

    def __init__(self, target, folder):
        from speculators import SpeculatorModel, SpeculatorModelConfig

        config = SpeculatorModelConfig.from_pretrained(folder)
        config.transformer_layer_config._attn_implementation = "eager"
        self.target, self.model = target, SpeculatorModel.from_pretrained(folder, config=config).float().eval()
        self.first_row = int(not config.sample_from_anchor)

    @torch.inference_mode()
    def record(self, text):
        """Return each depth's logits by token, and the greedy chain through any correction head."""
        model, size = self.model, self.model.block_size
        ids = torch.tensor([text + [0] * size])
        states = layer_inputs(self.target, ids[0].tolist(), model.target_layer_ids)
        is_anchor = torch.arange(ids.shape[1])[None] == len(text) - 1
        unused = torch.zeros(*ids.shape, model.hidden_size)
        hidden, logits, *_ = model._backbone_forward(states, ids, is_anchor, unused, 0 * ids, max_anchors=1)
        hidden, logits = hidden[0, self.first_row :], logits[0, self.first_row :]
        tokens = torch.arange(logits.shape[1]) + (model.d2t if model.use_draft_vocab else 0)
        chain = [torch.tensor(text[-1])]
        for state, row in zip(hidden, logits, strict=True):
            chain.append(tokens[self._choose(state, row, chain[-1])])
        by_token = torch.full((len(logits), model.verifier_vocab_size), -torch.inf)
        by_token[:, tokens] = logits
        return by_token.numpy(), np.array(chain[1:])

    def _choose(self, hidden, logits, previous):
        if selector := getattr(self.model, "candidate_selector", None):
            candidates, scores = selector.select(logits, hidden, previous)
            return candidates[scores.argmax()]
        if markov := getattr(self.model, "markov_head", None):
            logits = logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
        return logits.argmax()


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        llama, gemma, recorded = make_deep_target(Path(scratch) / "llama"), make_gemma4(Path(scratch) / "gemma"), {}
        for name, arguments in (VARIANTS | {"gemma": FOR_GEMMA}).items():
            folder = gemma if name == "gemma" else llama
            drafter = make_speculator(Path(scratch) / "drafters" / name, folder, **arguments)
            speculator = Speculator(reference_model(folder), drafter)
            logits, chains = zip(*(speculator.record(random_ids(length, 0)) for length in LENGTHS), strict=True)
            recorded |= {f"{name} logits": np.array(logits), f"{name} chains": np.array(chains)}
    np.savez_compressed(RECORDED, **recorded)
