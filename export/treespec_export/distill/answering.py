"""A job's first stage, in which the target model answers prompts and the answers are saved a shard at a time."""

from collections.abc import Iterator
from contextlib import suppress

from accelerate import Accelerator
from accelerate.utils import gather_object

from treespec.core.options import Options
from treespec.errors import TreespecError
from treespec.text.prompts import PromptEncoder
from treespec.utils.progress import Progress
from treespec_export.distill.answers import write_shard
from treespec_export.distill.clock import Clock
from treespec_export.distill.plan import Plan
from treespec_export.distill.prompts import PromptPool
from treespec_export.distill.target import FrozenTarget, LabelledAnswer
from treespec_export.steps.warmup import with_earlier

_MAX_TIME_SHARE = 0.3  # of the job's time, for this stage
_MAX_ANSWERS_PER_PROMPT = 4
_MAX_HELD_OUT_PROMPTS = 24
_MAX_PROMPT_TOKENS = 1024
_BATCHES_PER_SHARD = 4
_STAGE = "Writing answers"

Task = tuple[int, bool]  # a prompt's index, and whether to sample


class AnswerStage:
    """Generates the held-out answers and then the training answers, until its time or the prompts run out."""

    def __init__(
        self,
        accelerator: Accelerator,
        clock: Clock,
        plan: Plan,
        target: FrozenTarget,
        pool: PromptPool,
        progress: Progress,
    ) -> None:
        self._clock, self._plan, self._target, self._pool, self._progress = clock, plan, target, pool, progress
        self._rank, self._processes = accelerator.process_index, accelerator.num_processes
        self._record, manifest, self._batch_size = plan.workspace.record, plan.target.manifest, 16 * plan.batch_size
        longest = min(_MAX_PROMPT_TOKENS, manifest.max_context - plan.max_tokens)
        self._encoder = PromptEncoder(plan.target.tokenizer, manifest.text, longest)
        self._earlier_answers, self._deadline = ["Hello."], 0.0
        self.skipped_prompts: set[int] = set()  # those of this process that are too long or cannot be tokenized

    def run(self) -> Iterator[bool]:
        """Write one shard after another, and yield after each whether the job continues or was interrupted."""
        record, should_continue = self._record, self._clock.synchronize()
        start = 0 if record.shards else record.seconds  # the time spent starting up does not count
        self._deadline = start + _MAX_TIME_SHARE * (record.budget - start)
        while should_continue and record.training_began is None:
            until = self._deadline if record.shards else (record.seconds + self._deadline) / 2
            answers = self._answer(self._take_training_tasks() if record.shards else self._take_held_out_tasks(), until)
            path = self._plan.workspace.training / f"answers-{len(record.shards)}-{self._rank}.safetensors"
            record.shards += [each for each in gather_object([write_shard(path, answers)]) if each.tokens]
            should_continue = self._clock.synchronize()
            is_out_of_prompts = record.prompts_used == _MAX_ANSWERS_PER_PROMPT * (len(self._pool) - record.held_out)
            if len(record.shards) > 1 and (is_out_of_prompts or record.seconds >= self._deadline):
                record.training_began = record.seconds
                self._progress(_STAGE, 1, 1)
            elif is_out_of_prompts and should_continue:
                raise TreespecError(
                    "The model gave no answer to learn from: the prompts are too long for it, or it ends at once. "
                    "Use other prompts."
                )
            yield should_continue

    def _take_held_out_tasks(self) -> list[Task]:
        """Reserve the next few prompts for evaluation. This is repeated if the earlier ones gave no answer."""
        first, count = self._record.held_out, min(_MAX_HELD_OUT_PROMPTS, max(len(self._pool) // 10, 1))
        self._record.held_out = min(first + count, len(self._pool))
        return [(index, False) for index in range(first, self._record.held_out) if self._rank == 0]

    def _take_training_tasks(self) -> list[Task]:
        """Return this process's tasks for the next shard. A prompt gets at most one greedy answer, as all are equal."""
        record, processes = self._record, self._processes
        first, left = record.prompts_used, len(self._pool) - record.held_out
        record.prompts_used = min(
            first + _BATCHES_PER_SHARD * self._batch_size * processes, _MAX_ANSWERS_PER_PROMPT * left
        )
        turns = range(first + self._rank, record.prompts_used, processes)
        return [(record.held_out + turn % left, turn >= left or turn // processes % 2 == 1) for turn in turns]

    def _answer(self, tasks: list[Task], until: float) -> list[LabelledAnswer]:
        """Answer the tasks in batches of prompts of similar length, cutting the answers short at the time `until`."""
        plan, clock, answers = self._plan, self._clock, list[LabelledAnswer]()
        encoded = [(ids, samples) for index, samples in tasks if (ids := self._encode(index))]
        encoded.sort(key=lambda each: len(each[0]))

        def should_stop() -> bool:
            self._progress(_STAGE, int(min(clock.elapsed(), self._deadline)), int(self._deadline) + 1)
            return clock.is_interrupted or clock.elapsed() >= until

        def should_abandon() -> bool:
            # The deadline alone never abandons a batch while the job still has nothing to train on.
            return should_stop() and bool(clock.is_interrupted or answers or len(self._record.shards) > 1)

        for start in range(0, len(encoded), self._batch_size):
            prompts, samples = map(list, zip(*encoded[start : start + self._batch_size], strict=True))
            answers += self._target.answer(prompts, samples, plan.max_tokens, should_stop, should_abandon)
        texts = [plan.target.tokenizer.decode(each.tokens[-len(each.ids) :].tolist()) for each in answers]
        self._earlier_answers = texts or self._earlier_answers
        return answers

    def _encode(self, index: int) -> list[int] | None:
        """Return a prompt's token ids, or None if the prompt has to be skipped."""
        text, has_template = self._pool[index], self._plan.target.manifest.text.chat_template is not None
        if self._pool.path is None:
            text = with_earlier(text, self._earlier_answers[index % len(self._earlier_answers)])
        with suppress(TreespecError):
            return self._encoder.encode(text, Options(raw=not has_template, think=False))
        self.skipped_prompts.add(index)
        return None
