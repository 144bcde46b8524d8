"""One reply of a diffusion model. It is decoded block by block, and may then be refined as a draft."""

import logging
import math
from collections.abc import Generator
from dataclasses import replace
from itertools import count, groupby
from typing import NamedTuple, TypeVar

from tokenizers import Tokenizer

from treespec.backends.base import Backend, Logits
from treespec.backends.cache_pool import CachePool
from treespec.bundle.schema import Diffusion
from treespec.core.outputs import MASK
from treespec.decoding.base import ForwardPass, SequenceSpec, SequenceStatus, Step
from treespec.decoding.diffusion.canvas import Canvas, DenoisingRule
from treespec.decoding.diffusion.spans import Edges, SpanCache
from treespec.utils.progress import Progress

PRESETS = {"quality": DenoisingRule(0.7, 0.5), "speed": DenoisingRule(0.5, 0.0)}
WINDOW = 64  # the tokens that local refinement works on at a time
_MIN_SPARE_ROOM = 16  # the fewest tokens by which refinement can lengthen a draft

# The stages are generators that `propose` and `accept` advance in turn. A stage yields a `ForwardPass`, is sent its
# logits, and then yields a `Step` or None. It may also yield a `Step` that needs no pass.
Result = TypeVar("Result")
Stage = Generator[ForwardPass | Step | None, Logits, Result]

logger = logging.getLogger(__name__)


class DiffusionModel(NamedTuple):
    backend: Backend
    caches: CachePool[SpanCache]


class DiffusionSequence:
    def __init__(
        self,
        spec: SequenceSpec,
        first: DiffusionModel,
        target: DiffusionModel,
        special: Diffusion,
        tokenizer: Tokenizer,
    ) -> None:
        """`first` decodes the blocks. It is the target, or a drafter whose text the target then refines."""
        self.status = SequenceStatus(provisional="", passes=0, draft_passes=0)
        self._spec, self._first, self._target, self._special, self._tokenizer = spec, first, target, special, tokenizer
        self._prompt, self._options = spec.prompt, spec.options
        self._prompt_edges = list(range(0, len(spec.prompt) + 1, spec.options.block_length))
        self._will_refine = spec.options.refine != "off"
        self._caches: dict[DiffusionModel, SpanCache] = {}
        self._stages = self._run_stages()

    def start(self, progress: Progress) -> None:
        """Acquire the first model's cache. Any other is acquired when a stage needs it."""
        self._cache_of(self._first)

    def propose(self) -> ForwardPass | Step:
        work = next(self._stages)
        assert work is not None
        return work

    def accept(self, logits: Logits) -> Step | None:
        step = self._stages.send(logits)
        assert not isinstance(step, ForwardPass)
        return step

    def share_prefix(self, length: int) -> int:
        return length

    def release(self) -> None:
        while self._caches:
            model, cache = self._caches.popitem()
            model.caches.release(cache)

    def _cache_of(self, model: DiffusionModel) -> SpanCache:
        """Return the cache for this model. A stage must ask again after each pass, since it may have been released."""
        if model not in self._caches:
            self._caches[model] = model.caches.acquire(self._prompt)
        return self._caches[model]

    def _run_stages(self) -> Stage[None]:
        self.status.cached_tokens = self._cache_of(self._first).keep_matching(self._prompt, self._prompt_edges)
        self.status.prefilled = self.status.cached_tokens
        yield from self._prefill(self._first, self._prompt, self._prompt_edges)
        self.status.prefilled = None
        yield Step([])
        draft = [self._special.mask_token] * self._spec.max_tokens
        if self._options.refine_from != "masks":
            draft = yield from self._decode_blocks()
            self.status.draft = self._to_text(draft) if self._will_refine else None
        if self._will_refine:
            yield from self._refine(draft)

    def _prefill(self, model: DiffusionModel, tokens: list[int], edges: Edges) -> Stage[None]:
        """Commit these spans, keeping those that the cache holds already."""
        while self._cache_of(model).keep_matching(tokens, edges) < edges[-1]:
            chunk = self._cache_of(model).next_chunk(edges)
            yield self._cache_of(model).forward_pass(tokens, chunk, logits_from=chunk[-1] - 1)
            self._cache_of(model).commit(chunk)
            if self.status.prefilled is not None:
                self.status.prefilled = chunk[-1] if chunk[-1] < edges[-1] else None
            yield None

    def _decode_blocks(self) -> Stage[list[int]]:
        """Write the reply from masks, one block after another. Return its tokens."""
        options, start, size = self._options, len(self._prompt), self._options.block_length
        # Blocks are counted from the start of the prompt, so the reply's first block may begin within the prompt.
        end = min(-(-(start + self._spec.max_tokens) // size) * size, self._first.backend.capacity)
        canvas = self._new_canvas([self._special.mask_token] * (end - start))
        rule = PRESETS[options.preset or ("speed" if self._will_refine else "quality")]
        given = {name: getattr(options, name) for name in ("threshold", "editing_threshold", "editing_passes")}
        rule = replace(rule, **{name: value for name, value in given.items() if value is not None})
        yield from self._denoise(self._first, canvas, [*range(0, end, size), end], rule, is_draft=self._will_refine)
        return self._cut_at_end(canvas.tokens[start:])

    def _refine(self, draft: list[int]) -> Stage[None]:
        """Let the target edit a draft, all at once or one window after another."""
        options, start, end_token = self._options, len(self._prompt), self._special.end_token
        # Unless the request sets a length, the canvas is cut to little more than the draft. The default length would
        # be nearly all end tokens, which is slow and may sway the model.
        spare = max(options.block_length, _MIN_SPARE_ROOM)
        length = min(options.max_tokens or len(draft) + spare, self._spec.max_tokens)
        canvas = self._new_canvas(draft + [end_token] * (length - len(draft)))
        self.status.provisional = self._to_text(draft) if options.refine_passes else ""
        yield Step([] if options.refine_passes else canvas.tokens[start:])
        windows = range(start + WINDOW, start + length, WINDOW) if options.refine == "local" else ()
        threshold = PRESETS["speed"].threshold if options.threshold is None else options.threshold
        rule = DenoisingRule(threshold, options.refine_threshold, math.inf, options.refine_passes)
        yield from self._denoise(self._target, canvas, [*self._prompt_edges, *windows, start + length], rule)
        yield Step([end_token])  # this is reached only if the text has filled a canvas that was cut short

    def _denoise(
        self, model: DiffusionModel, canvas: Canvas, edges: Edges, rule: DenoisingRule, is_draft: bool = False
    ) -> Stage[None]:
        """Work on each span of the reply in turn, up to the first that holds an end token."""
        start, status = len(self._prompt), self.status
        for spans in range(len(self._prompt_edges) + 1, len(edges) + 1):
            span, editing_passes = range(max(edges[spans - 2], start), edges[spans - 1]), 0
            for passes in count(1):
                editing_passes += not canvas.has_masks(span)
                changed = yield from self._run_pass(model, canvas, edges[:spans], span, rule, passes >= rule.passes)
                is_out_of_edits = editing_passes >= rule.editing_passes and not canvas.has_masks(span)
                is_done = not changed or passes >= rule.passes or is_out_of_edits
                if is_draft:
                    status.draft_passes = (status.draft_passes or 0) + 1
                else:
                    status.passes = (status.passes or 0) + 1
                yield self._report(canvas, span, is_draft, is_final=is_done and not is_draft)
                if is_done:
                    break
            if any(token in self._spec.end_ids for token in canvas.tokens[start : span.stop]):
                return

    def _run_pass(
        self, model: DiffusionModel, canvas: Canvas, edges: Edges, span: range, rule: DenoisingRule, fills_all: bool
    ) -> Stage[bool]:
        """Run one forward pass over the last span, and update the canvas from it. Return whether anything changed."""
        yield from self._prefill(model, canvas.tokens, edges[:-1])
        temperature = self._spec.sampler.temperature
        logits = yield self._cache_of(model).forward_pass(canvas.tokens, edges, span.start, temperature)
        if not (changed := canvas.update(logits, span, rule, fills_all)):
            self._cache_of(model).commit(edges)  # nothing changed, so the keys and values are those of the final tokens
        return changed

    def _report(self, canvas: Canvas, span: range, is_draft: bool, is_final: bool) -> Step:
        """Update the provisional text after a pass. Return the step, with the span's tokens if they are final."""
        start = len(self._prompt)
        final_until = span.stop if is_final else start if is_draft else span.start
        # While a whole draft is being refined, its later spans are shown too.
        shown = self._cut_at_end(canvas.tokens[start : span.stop if self.status.draft is None else None])
        self.status.provisional = self._to_text(shown[final_until - start :])
        if is_final and self.status.draft and span.start == start and canvas.tokens[start] in self._spec.end_ids:
            logger.warning("Refinement erased the whole draft. A smaller --max-tokens, or none, may help.")
        return Step(canvas.tokens[span.start : span.stop] if is_final else [])

    def _new_canvas(self, reply: list[int]) -> Canvas:
        return Canvas(self._prompt, reply, self._special.mask_token, self._spec.sampler)

    def _cut_at_end(self, reply: list[int]) -> list[int]:
        """Cut a reply after its first end token, or else at its greatest length."""
        ends = (at + 1 for at, token in enumerate(reply) if token in self._spec.end_ids)
        return reply[: min(next(ends, self._spec.max_tokens), self._spec.max_tokens)]

    def _to_text(self, tokens: list[int]) -> str:
        """Decode tokens that are not final, with a placeholder for each mask."""
        runs = groupby((token for token in tokens if token not in self._spec.end_ids), self._special.mask_token.__eq__)
        decode = self._tokenizer.decode
        return "".join(MASK * len(list(run)) if are_masks else decode(list(run)) for are_masks, run in runs)
