"""The drafter with its optimisers, and their state as plain tensors."""

import math
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from treespec.errors import TreespecError
from treespec_export.distill.answers import Batch
from treespec_export.distill.network import DraftNetwork
from treespec_export.distill.objective import chain_rounds, loss_of
from treespec_export.distill.target import Target

_WARM_UP, _COOL_DOWN = 0.03, 0.5  # shares of the training time
_MOST_SKIPPED = 10  # steps in a row, for gradients that are not finite


class Trainer:
    def __init__(self, accelerator: Accelerator, target: Target, config: dict[str, Any], sample: Batch) -> None:
        self._accelerator, self._target = accelerator, target
        self.network = DraftNetwork(config).to(target.device)
        self.network.adapt(target.taps(sample.tokens, self.network.taps)[sample.is_answer], target.head)
        self._skipped = 0
        self._rate = 0.05 / math.sqrt(config["hidden_size"])
        named = dict(self.network.named_parameters())
        matrices = [named.pop(name) for name in list(named) if named[name].ndim == 2 and name != "embed_proj.2.weight"]
        self._optimisers = [
            torch.optim.Muon(matrices, self._rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(named.values(), self._rate, betas=(0.9, 0.98), weight_decay=0),
        ]
        self._forward = accelerator.prepare(self.network)

    def step(self, batch: Batch, done: float) -> int:
        """`done` is the share of training that has passed. Return the number of anchors."""
        with self._autocast():
            loss, anchors = loss_of(self._forward, self.network, self._target, batch, done)
        self._accelerator.backward(loss)
        is_finite = self._accelerator.clip_grad_norm_(self.network.parameters(), 1.0).isfinite()
        self._skipped = 0 if is_finite else self._skipped + 1
        if self._skipped > _MOST_SKIPPED:
            raise TreespecError("The gradients are not finite. Check the checkpoint with treespec-export --verify.")
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = self._rate * max(min(done / _WARM_UP, 1, (1 - done) / _COOL_DOWN), 0.02)
            if is_finite:
                optimiser.step()
            optimiser.zero_grad()
        return anchors

    def tokens_per_round(self, batches: list[Batch]) -> float:
        with self._autocast():
            tokens, rounds = zip(*(chain_rounds(self.network, self._target, batch) for batch in batches), strict=True)
        return float(sum(tokens) / sum(rounds))

    def _autocast(self) -> Any:
        dtype = self._target.head.dtype
        return torch.autocast(self._target.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)

    def state(self) -> dict[str, Tensor]:
        tensors = {f"network:{name}": tensor for name, tensor in self.network.state_dict().items()}
        for number, optimiser in enumerate(self._optimisers):
            for index, moments in optimiser.state_dict()["state"].items():
                tensors |= {f"{number}:{index}:{name}": tensor for name, tensor in moments.items()}
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.network.load_state_dict({name: tensors.pop(f"network:{name}") for name in self.network.state_dict()})
        states = [optimiser.state_dict() for optimiser in self._optimisers]
        for key, tensor in tensors.items():
            number, index, name = key.split(":")
            states[int(number)]["state"].setdefault(int(index), {})[name] = tensor
        for optimiser, state in zip(self._optimisers, states, strict=True):
            optimiser.load_state_dict(state)
