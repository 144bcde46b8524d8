"""Record tests/data/eagle3.npz with speculators' own class. tests/data/README.md gives the command."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import load_file

from checkpoints import reference_model
from eagle_checkpoints import VARIANTS, layer_inputs, make_deep_target, make_eagle3
from hybrid_checks import make_mtp_drafts, make_script

RECORDED = Path(__file__).parents[1] / "data" / "eagle3.npz"


def make_recorded_script(target):
    return make_script(target, context=40)


class Speculator:
    """Runs the forward pass that speculators trains, in which each further step is fed the text's next token."""

    def __init__(self, target, folder):
        from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

        config = Eagle3SpeculatorConfig.from_pretrained(folder)
        config.transformer_layer_config._attn_implementation = "eager"
        self.target, self.model = target, Eagle3DraftModel.from_pretrained(folder, config=config).float().eval()
        # It takes the target's table only if it finds a NaN in its own, which transformers may leave uninitialized.
        if "embed_tokens.weight" not in load_file(folder / "model.safetensors"):
            self.model.embed_tokens.weight.fill_(torch.nan)
            self.model.load_verifier_weights()

    @torch.inference_mode()
    def logits(self, text, path=()):
        ids, root, logits = [*text, *path], len(text) - 2, []
        states = layer_inputs(self.target, ids[:-1], self.model.target_layer_ids)
        with self.model.lm_head.register_forward_hook(lambda _, inputs, output: logits.append(output[0, root])):
            following = torch.tensor([ids[1:]])
            self.model(states, following, torch.zeros_like(following), ttt_steps=1 + len(path))
        return torch.stack(logits).numpy()


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        target = reference_model(folder := make_deep_target(Path(scratch) / "target"))
        script, recorded = make_recorded_script(target), {}
        for name, arguments in VARIANTS.items():
            speculator = Speculator(target, make_eagle3(Path(scratch) / name, folder, **arguments))
            recorded[name] = np.array([draft.logits for draft in make_mtp_drafts(speculator, script)])
    np.savez(RECORDED, **recorded)
