"""A job's first stage: the target answers prompts, a file at a time."""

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
from treespec_export.distill.target import Answer, Target
from treespec_export.steps.warmup import with_earlier

_SHARE = 0.3  # of the time, at most
_MOST_ANSWERS = 4  # to one prompt
_HELD_OUT, _LONGEST_PROMPT = 24, 1024
_BATCHES_IN_A_SHARD = 4
_STAGE = "Writing answers"

Task = tuple[int, bool]  # a prompt's index, and whether to sample


class Answering:
    def __init__(
        self, accelerator: Accelerator, clock: Clock, plan: Plan, target: Target, pool: PromptPool, progress: Progress
    ) -> None:
        self._clock, self._plan, self._target, self._pool, self._progress = clock, plan, target, pool, progress
        self._rank, self._processes = accelerator.process_index, accelerator.num_processes
        self._record, manifest, self._size = plan.workspace.record, plan.target.manifest, 16 * plan.batch_size
        longest = min(_LONGEST_PROMPT, manifest.max_context - plan.max_tokens)
        self._encoder = PromptEncoder(plan.target.tokenizer, manifest.text, longest)
        self._earlier, self._deadline = ["Hello."], 0.0
        self.unfit: set[int] = set()  # this process's prompts that are too long, or beyond the tokenizer

    def run(self) -> Iterator[bool]:
        """After each file, yield whether the job goes on."""
        record, goes_on = self._record, self._clock.agree()
        start = 0 if record.shards else record.seconds  # starting up takes none of the share
        self._deadline = start + _SHARE * (record.budget - start)
        while goes_on and record.training_began is None:
            until = self._deadline if record.shards else (record.seconds + self._deadline) / 2
            answers = self._answer(self._training_tasks() if record.shards else self._held_out_tasks(), until)
            path = self._plan.workspace.training / f"answers-{len(record.shards)}-{self._rank}.safetensors"
            record.shards += [each for each in gather_object([write_shard(path, answers)]) if each.tokens]
            goes_on = self._clock.agree()
            is_spent = record.prompts_used == _MOST_ANSWERS * (len(self._pool) - record.held_out)
            if len(record.shards) > 1 and (is_spent or record.seconds >= self._deadline):
                record.training_began = record.seconds
                self._progress(_STAGE, 1, 1)
            elif is_spent and goes_on:
                raise TreespecError(
                    "The model gave no answer to learn from: the prompts are too long for it, or it ends at once. "
                    "Use other prompts."
                )
            yield goes_on

    def _held_out_tasks(self) -> list[Task]:
        """The next few, should the last have given no answer."""
        first, count = self._record.held_out, min(_HELD_OUT, max(len(self._pool) // 10, 1))
        self._record.held_out = min(first + count, len(self._pool))
        return [(index, False) for index in range(first, self._record.held_out) if self._rank == 0]

    def _training_tasks(self) -> list[Task]:
        """A prompt has at most one greedy answer, since another would be the same."""
        record, processes = self._record, self._processes
        first, left = record.prompts_used, len(self._pool) - record.held_out
        record.prompts_used = min(first + _BATCHES_IN_A_SHARD * self._size * processes, _MOST_ANSWERS * left)
        turns = range(first + self._rank, record.prompts_used, processes)
        return [(record.held_out + turn % left, turn >= left or turn // processes % 2 == 1) for turn in turns]

    def _answer(self, tasks: list[Task], until: float) -> list[Answer]:
        plan, clock, answers = self._plan, self._clock, list[Answer]()
        encoded = [(ids, samples) for index, samples in tasks if (ids := self._encoded(index))]
        encoded.sort(key=lambda each: len(each[0]))

        def must_end() -> bool:
            self._progress(_STAGE, int(min(clock.elapsed(), self._deadline)), int(self._deadline) + 1)
            return clock.is_interrupted or clock.elapsed() >= until

        def gives_up() -> bool:  # the clock cannot end a job that has nothing to train on
            return must_end() and bool(clock.is_interrupted or answers or len(self._record.shards) > 1)

        for start in range(0, len(encoded), self._size):
            prompts, samples = map(list, zip(*encoded[start : start + self._size], strict=True))
            answers += self._target.answer(prompts, samples, plan.max_tokens, must_end, gives_up)
        texts = [plan.target.tokenizer.decode(each.tokens[-len(each.ids) :].tolist()) for each in answers]
        self._earlier = texts or self._earlier
        return answers

    def _encoded(self, index: int) -> list[int] | None:
        text, has_template = self._pool[index], self._plan.target.manifest.text.chat_template is not None
        if self._pool.path is None:
            text = with_earlier(text, self._earlier[index % len(self._earlier)])
        with suppress(TreespecError):
            return self._encoder.encode(text, Options(raw=not has_template, think=False))
        self.unfit.add(index)
        return None
