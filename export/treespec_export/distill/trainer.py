"""The drafter with its optimizers, and their state as plain tensors."""

import math
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from treespec.errors import TreespecError
from treespec_export.distill.answers import TrainingBatch
from treespec_export.distill.drafter import TrainableDrafter
from treespec_export.distill.objective import compute_loss, count_chain_rounds
from treespec_export.distill.target import FrozenTarget

_WARM_UP, _COOL_DOWN = 0.03, 0.5  # shares of the training time
_MAX_SKIPPED_STEPS = 10  # how many steps in a row may have gradients that are not finite


class Trainer:
    """Trains a new drafter, with Muon for its hidden matrices and AdamW for its other parameters."""

    def __init__(
        self, accelerator: Accelerator, target: FrozenTarget, config: dict[str, Any], sample: TrainingBatch
    ) -> None:
        self._accelerator, self._target = accelerator, target
        self.drafter = TrainableDrafter(config).to(target.device)
        self.drafter.initialize_from_target(
            target.hidden_states(sample.tokens, self.drafter.target_layers)[sample.is_answer], target.head
        )
        self._skipped = 0
        self._learning_rate = 0.05 / math.sqrt(config["hidden_size"])
        named = dict(self.drafter.named_parameters())
        matrices = [named.pop(name) for name in list(named) if named[name].ndim == 2 and name != "embed_proj.2.weight"]
        self._optimizers = [
            torch.optim.Muon(matrices, self._learning_rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(named.values(), self._learning_rate, betas=(0.9, 0.98), weight_decay=0),
        ]
        self._forward = accelerator.prepare(self.drafter)

    def step(self, batch: TrainingBatch, done: float) -> int:
        """Take one step, and return the number of anchors. `done` is the share of training that has passed."""
        with self._autocast():
            loss, anchors = compute_loss(self._forward, self.drafter, self._target, batch, done)
        self._accelerator.backward(loss)
        is_finite = self._accelerator.clip_grad_norm_(self.drafter.parameters(), 1.0).isfinite()
        self._skipped = 0 if is_finite else self._skipped + 1
        if self._skipped > _MAX_SKIPPED_STEPS:
            raise TreespecError("The gradients are not finite. Check the checkpoint with treespec-export --verify.")
        schedule = max(min(done / _WARM_UP, 1, (1 - done) / _COOL_DOWN), 0.02)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self._learning_rate * schedule
            if is_finite:
                optimizer.step()
            optimizer.zero_grad()
        return anchors

    def tokens_per_round(self, batches: list[TrainingBatch]) -> float:
        """Return the tokens a round that `--tree chain` would reach on these greedy answers."""
        with self._autocast():
            tokens, rounds = zip(
                *(count_chain_rounds(self.drafter, self._target, batch) for batch in batches), strict=True
            )
        return float(sum(tokens) / sum(rounds))

    def _autocast(self) -> Any:
        dtype = self._target.head.dtype
        return torch.autocast(self._target.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)

    def state(self) -> dict[str, Tensor]:
        """Return the drafter's and the optimizers' tensors. The drafter's keys have the stored prefix "network:"."""
        tensors = {f"network:{name}": tensor for name, tensor in self.drafter.state_dict().items()}
        for number, optimizer in enumerate(self._optimizers):
            for index, parameter_state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}:{index}:{name}": tensor for name, tensor in parameter_state.items()}
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Load the tensors that `state` returned."""
        self.drafter.load_state_dict({name: tensors.pop(f"network:{name}") for name in self.drafter.state_dict()})
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        for key, tensor in tensors.items():
            number, index, name = key.split(":")
            states[int(number)]["state"].setdefault(int(index), {})[name] = tensor
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(state)
