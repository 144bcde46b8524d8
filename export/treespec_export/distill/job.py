"""Running a job within its time budget: the target model answers prompts, and the drafter trains on the answers."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from safetensors.torch import load_file, save

from treespec.errors import TreespecError
from treespec.utils.files import write_atomically
from treespec.utils.progress import Progress
from treespec_export.distill.answering import AnswerStage
from treespec_export.distill.answers import TrainingBatch, read_shard, shuffled_batches
from treespec_export.distill.clock import Clock
from treespec_export.distill.plan import Plan
from treespec_export.distill.prompts import PromptPool
from treespec_export.distill.target import FrozenTarget
from treespec_export.distill.trainer import Trainer
from treespec_export.distill.workspace import Evaluation

_EVALUATIONS = 10  # spread evenly over the training time
_LONGEST_UNSAVED_S = 300


def run_job(plan: Plan, prompts: PromptPool, started: float, progress: Progress, say: Callable[[str], None]) -> bool:
    """Run or resume a job. Return True if it finished, and False if it was interrupted.

    `started` is the `time.monotonic()` at which this run began.
    """
    accelerator, workspace = Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no"), plan.workspace
    accelerator.wait_for_everyone()  # every process must have read the folder before one changes it
    with workspace.locked() if accelerator.is_main_process else nullcontext():
        clock = Clock(accelerator, workspace.record, started)
        try:
            job = _Job(accelerator, clock, plan, progress, say)
            with clock.catch_signals():
                workspace.is_done = job.generate_answers(prompts) and job.train()
        except RuntimeError as error:
            # On the CPU, torch has no error class for running out of memory, so only the message can tell.
            if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
                raise
            raise TreespecError("The device ran out of memory. Run it again with a lower --batch-size.") from None
        accelerator.wait_for_everyone()
    accelerator.end_training()
    return workspace.is_done


class _Job:
    def __init__(
        self, accelerator: Accelerator, clock: Clock, plan: Plan, progress: Progress, say: Callable[[str], None]
    ) -> None:
        self._accelerator, self._clock, self._plan, self._progress, self._say = accelerator, clock, plan, progress, say
        self._record = record = plan.workspace.record
        if record.seconds:
            say(f"Resuming after {record.seconds / 60:.1f} of {record.budget / 60:g} min and {record.steps} steps.")
        device = accelerator.device
        self._target = FrozenTarget(plan.target, device, _choose_dtype(device, plan.target.manifest.shape.hidden))
        torch.manual_seed(1000 * (record.prompts_used + record.steps) + accelerator.process_index)

    def generate_answers(self, prompts: PromptPool) -> bool:
        """Run the first stage, unless an earlier run finished it. Return False if it was interrupted."""
        if self._record.training_began is not None:
            return True
        stage = AnswerStage(self._accelerator, self._clock, self._plan, self._target, prompts, self._progress)
        should_continue = False
        for should_continue in stage.run():  # noqa: B007 (the last value is used after the loop)
            self._save()
        if should_continue:
            num_skipped = len(set(gather_object(list(stage.skipped_prompts))))
            skipped = f" Prompts that did not fit, and were left out: {num_skipped}." if num_skipped else ""
            self._say(f"The answers have {sum(each.tokens for each in self._record.shards[1:]):,} tokens.{skipped}")
        return should_continue

    def train(self) -> bool:
        """Train until the time is up, evaluating and saving along the way. Return False if it was interrupted."""
        plan, record, device = self._plan, self._record, self._accelerator.device
        answers, size = read_shard(plan.workspace, record.shards[0]), plan.batch_size
        held_out = [TrainingBatch.of(answers[start : start + size], device) for start in range(0, len(answers), size)]
        trainer = Trainer(self._accelerator, self._target, plan.config, held_out[-1])
        if record.steps:
            with plan.workspace.wrap_errors():
                trainer.restore(load_file(plan.workspace.checkpoint))
        batches = shuffled_batches(plan.workspace, size, record.steps)
        assert record.training_began is not None
        began, saved_at, evaluation_s = record.training_began, record.seconds, 0.0
        for batch in islice(batches, self._accelerator.process_index, None, self._accelerator.num_processes):
            span = max(record.budget - evaluation_s - began, 1e-3)  # the last evaluation must fit in too
            anchors = trainer.step(TrainingBatch.of(batch, device), min((record.seconds - began) / span, 1))
            record.steps += 1
            should_continue = self._clock.synchronize(anchors)
            done = (record.seconds - began) / span
            self._progress("Training", min(int(1000 * done), 1000), 1000)
            if should_evaluate := should_continue and (done >= 1 or done >= (len(record.history) + 1) / _EVALUATIONS):
                self._evaluate(trainer, held_out)
            if should_evaluate or not should_continue or record.seconds - saved_at > _LONGEST_UNSAVED_S:
                self._save(trainer)
                saved_at = record.seconds
                should_continue &= self._clock.synchronize()
                evaluation_s = record.seconds - saved_at if should_evaluate else evaluation_s
            if (should_evaluate and done >= 1) or not should_continue:
                break
        return should_evaluate and done >= 1

    def _evaluate(self, trainer: Trainer, held_out: list[TrainingBatch]) -> None:
        record, acceptance = self._record, trainer.tokens_per_round(held_out)
        record.history.append(Evaluation(record.seconds, record.trained_tokens, acceptance))
        so_far = f"{record.seconds / 60:.1f} min, {record.trained_tokens:,} tokens trained on"
        self._say(f"{so_far}: {acceptance:.2f} held-out tokens a round")

    def _save(self, trainer: Trainer | None = None) -> None:
        if self._accelerator.is_main_process:
            workspace, state = self._plan.workspace, trainer.state() if trainer else {}
            write_atomically(workspace.checkpoint, memoryview(save(state, workspace.metadata())))
            if trainer:
                workspace.write_drafter(self._plan.config, save(trainer.drafter.to_checkpoint(), {"format": "pt"}))


def _choose_dtype(device: torch.device, hidden: int) -> torch.dtype:
    """Return bfloat16 if it is faster on this device. On a CPU, a narrow model loses more in conversions."""
    if device.type == "cpu":
        is_faster = hidden >= 256 and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    else:
        is_faster = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_faster else torch.float32
