"""Finding the tensors that a drafter's GGUF file has beyond a decoder's."""

from dataclasses import replace

import numpy as np

from treespec_export.checkpoint.gguf.architectures import ASSISTANT, DFLASH, EAGLE3
from treespec_export.checkpoint.gguf.metadata import TranslatedConfig
from treespec_export.checkpoint.gguf.views import Finder


def count_head_rows(config: TranslatedConfig) -> int:
    return config.count("draft_vocab_size", config.count("vocab_size"))


def add_drafter(drafter: Finder) -> None:
    """Add a drafter's own tensors. A model has none."""
    if (add := _BY_ARCHITECTURE.get(drafter.config.architecture)) is None:
        return
    add(drafter)
    if drafter.config.architecture != ASSISTANT and drafter.has("d2t"):
        # The file has each row's token, where the original has the token less the row's index.
        view = drafter.take("d2t", [count_head_rows(drafter.config)], is_ids=True)
        drafter.put(
            "d2t", replace(view, restore=lambda tokens: tokens - np.arange(len(tokens), dtype=np.float32)[:, None])
        )


def _add_eagle3(drafter: Finder) -> None:
    config, hidden = drafter.config, drafter.hidden
    taps = len(config.get("eagle_aux_hidden_state_layer_ids")) * config.count("target_hidden_size")
    drafter.add_matrix("fc", "fc", hidden, taps)
    drafter.add_norm("blk.0.attn_norm_2", "layers.0.hidden_norm", hidden)
    if config.flag("norm_before_fc"):
        drafter.add_norm("enc.output_norm", "input_norm", taps)


def _add_assistant(drafter: Finder) -> None:
    backbone = drafter.config.count("backbone_hidden_size")
    drafter.add_matrix("nextn.pre_projection", "pre_projection", drafter.hidden, 2 * backbone)
    drafter.add_matrix("nextn.post_projection", "post_projection", backbone, drafter.hidden)


def _add_dflash(drafter: Finder) -> None:
    config, hidden, vocab = drafter.config, drafter.hidden, drafter.config.count("vocab_size")
    drafter.add_matrix("fc", "fc", hidden, len(config.get("target_layer_ids")) * hidden)
    drafter.add_norm("enc.output_norm", "hidden_norm", hidden)
    if rank := config.get("markov_rank"):
        drafter.add_matrix("markov_w1", "markov_head.markov_w1", vocab, rank)
        drafter.add_matrix("markov_w2", "markov_head.markov_w2", count_head_rows(config), rank)
    if not config.get("selector_rank"):
        return
    rank, kernel = config.count("selector_rank"), config.count("conv_kernel_size")
    drafter.add_matrix("selector_predecessor", "candidate_selector.predecessor_codebook", vocab, rank)
    drafter.add_matrix("selector_successor", "candidate_selector.successor_codebook", vocab, rank)
    drafter.add_matrix("selector_hidden", "candidate_selector.hidden_projection", rank, hidden)
    outputs = 2 * kernel * (hidden // config.count("conv_group_size"))
    for index in range(config.count("num_hidden_layers")):
        for stored, module in (("attn_conv", "attention_conv"), ("ffn_conv", "mlp_conv")):
            conv = drafter.within(f"blk.{index}.{stored}_", f"layers.{index}.{module}.")
            conv.add("base", "base_kernel", [2, kernel, hidden])
            conv.add_matrix("proj", "kernel_projection", outputs, hidden)


_BY_ARCHITECTURE = {DFLASH: _add_dflash, EAGLE3: _add_eagle3, ASSISTANT: _add_assistant}
