"""Turning a sequence's steps into the events and the reply that a caller sees."""

from collections.abc import Sequence

from treespec.core.outputs import Event, Logprob, Reply
from treespec.decoding.base import SequenceStatus, Step
from treespec.text.output_parser import ReasoningAndToolParser
from treespec.text.stop_checker import StopChecker


class OutputProcessor:
    def __init__(
        self,
        checker: StopChecker,
        parser: ReasoningAndToolParser,
        status: SequenceStatus,
        logprobs: Sequence[Logprob],
        prompt_tokens: int,
        backend: str,
    ) -> None:
        """The sequence keeps `status` up to date, and its sampler appends to `logprobs`."""
        self._checker, self._parser, self._status, self._logprobs = checker, parser, status, logprobs
        self._prompt_tokens, self._backend = prompt_tokens, backend
        self._accepted: list[int] = []
        self._tree_sizes: list[int] = []
        self._is_prefilled = False
        self._prefill_s = self._decode_s = 0.0

    def add_time(self, seconds: float) -> None:
        """Count time that was spent on this request. Up to the first step it is the prefill's."""
        if self._is_prefilled:
            self._decode_s += seconds
        else:
            self._prefill_s += seconds

    def process(self, step: Step) -> Event:
        """Return a step's event. If the step ends the reply, the event holds that too."""
        text, token_ids = self._checker.add(step.tokens)
        if self._is_prefilled and step.tree_size:
            self._accepted.append(len(token_ids))
            self._tree_sizes.append(step.tree_size)
        self._is_prefilled = True
        return self._make_event(text, token_ids)

    def cancel(self) -> Event:
        """End the reply where it stands, and return its last event."""
        return self._make_event(self._checker.cancel(), [])

    def _make_event(self, text: str, token_ids: list[int]) -> Event:
        checker, status = self._checker, self._status
        is_last, end = checker.finish_reason is not None, len(checker.token_ids)
        thinking, answer = self._parser.add(text, is_last)
        logprobs = list(self._logprobs[end - len(token_ids) : end])
        provisional = "" if is_last or status.provisional is None else checker.held + status.provisional
        reply = self._make_reply() if is_last else None
        return Event(text, token_ids, reply, thinking, answer, logprobs, provisional, status.draft)

    def _make_reply(self) -> Reply:
        checker, parser, status = self._checker, self._parser, self._status
        assert checker.finish_reason
        return Reply(
            text=checker.text,
            token_ids=checker.token_ids,
            finish_reason=checker.finish_reason,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=status.cached_tokens,
            accepted=self._accepted,
            tree_sizes=self._tree_sizes,
            prefill_s=self._prefill_s,
            decode_s=self._decode_s,
            backend=self._backend,
            thinking=parser.thinking,
            answer=parser.answer,
            tool_calls=parser.calls,
            logprobs=list(self._logprobs[: len(checker.token_ids)]),
            passes=status.passes,
            draft_passes=status.draft_passes,
            draft=status.draft,
        )
