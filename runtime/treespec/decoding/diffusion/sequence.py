"""One reply: block decoding alone, or as a draft that is then refined."""

import math
from collections.abc import Collection, Generator, Iterator
from dataclasses import replace

from treespec.bundle.manifest import Diffusion
from treespec.core.options import MAX_BLOCK_LENGTH, Options
from treespec.decoding.diffusion.canvas import Canvas, Rule
from treespec.decoding.diffusion.spans import Edges, SpanCache
from treespec.errors import ContextOverflowError, TreespecError
from treespec.sampling.sampler import Sampler

DEFAULT_CANVAS = 512
PRESETS = {"quality": Rule(0.7, 0.5), "speed": Rule(0.5, 0.0)}
WINDOW = 64  # of local refinement
_LEAST_ROOM = 16  # for a refinement to lengthen its draft by

Passes = Iterator[list[int] | None]  # the tokens that each made final, or None for one that only filled a cache


class DiffusionRequest:
    """Its attributes say how far it has come."""

    def __init__(
        self,
        caches: list[SpanCache],
        special: Diffusion,
        end_ids: Collection[int],
        prompt: list[int],
        length: int,
        options: Options,
    ) -> None:
        """`caches` are the model's, and then its drafter's if it has one. `length` is the canvas's."""
        self.provisional: list[int] = []  # what now follows the final tokens, masks included
        self.draft: list[int] | None = None  # once it is whole
        self.cached = self.passes = self.draft_passes = 0
        self._special, self._end_ids, self._prompt, self._length = special, end_ids, prompt, length
        self._options, self._sampler = options, Sampler(options, prompt)
        self._refines, self._cache = options.refine != "off", caches[0]
        self._first_cache = caches[-1] if self._refines and options.refine_from in (None, "drafter") else caches[0]
        self._prompt_edges = list(range(0, len(prompt) + 1, options.block_length))
        self._check(has_drafter=len(caches) > 1)

    def _check(self, has_drafter: bool) -> None:
        if self._options.refine_from == "drafter" and not has_drafter:
            raise TreespecError("This model has no drafter whose text it could refine. Name one with --drafter.")
        if len(self._prompt) >= (capacity := self._first_cache.backend.capacity):
            raise ContextOverflowError(f"The prompt fills the drafter's {capacity} tokens. Use --refine-from self.")
        backend = self._cache.backend
        if self._options.refine == "global" and self._length > (most := backend.max_batch_tokens - MAX_BLOCK_LENGTH):
            raise TreespecError(
                f"Global refinement takes the whole canvas in one pass, which on the {backend.name} backend holds "
                f"{most} tokens. Lower --max-tokens, or use --refine local."
            )

    def run(self) -> Generator[list[int] | None, None, None]:
        """The first list is empty, and ends the prompt's prefill. The caller may leave at any time."""
        self.cached = self._prompt_edges[-1]
        for rows in self._first_cache.prefill(self._prompt, self._prompt_edges):
            self.cached = max(self.cached - rows, 0)
            yield None
        yield []
        draft = [self._special.mask_token] * self._length
        if self._options.refine_from != "masks":
            draft = yield from self._decode_blocks()
            self.draft = draft if self._refines else None
        if self._refines:
            yield from self._refine(draft)

    def _decode_blocks(self) -> Generator[list[int] | None, None, list[int]]:
        options, first, cache = self._options, len(self._prompt), self._first_cache
        size, capacity = options.block_length, cache.backend.capacity
        end = min(-(-(first + self._length) // size) * size, capacity)  # blocks are counted from the prompt's start
        canvas = self._canvas([self._special.mask_token] * (end - first))
        rule = PRESETS[options.preset or ("speed" if self._refines else "quality")]
        given = {name: getattr(options, name) for name in ("threshold", "editing_threshold", "editing_passes")}
        rule = replace(rule, **{name: value for name, value in given.items() if value is not None})
        for final in self._settle(canvas, cache, [*range(0, end, size), end], rule, is_draft=self._refines):
            self.draft_passes, self.passes = (canvas.passes, 0) if self._refines else (0, canvas.passes)
            yield final
        return self._cut(canvas.tokens[first:])

    def _refine(self, draft: list[int]) -> Passes:
        options, first = self._options, len(self._prompt)
        # A canvas that nobody asked for would be nearly all end tokens, which is slow and may sway the model.
        length = min(options.max_tokens or len(draft) + max(options.block_length, _LEAST_ROOM), self._length)
        canvas = self._canvas(draft + [self._special.end_token] * (length - len(draft)))
        self.provisional = draft if options.refine_passes else []
        yield [] if options.refine_passes else canvas.tokens[first:]
        windows = range(first + WINDOW, first + length, WINDOW) if options.refine == "local" else ()
        threshold = PRESETS["speed"].threshold if options.threshold is None else options.threshold
        rule = Rule(threshold, options.refine_threshold, math.inf, options.refine_passes)
        for final in self._settle(canvas, self._cache, [*self._prompt_edges, *windows, first + length], rule):
            self.passes = canvas.passes
            yield final
        yield [self._special.end_token]  # if the text has filled a shortened canvas

    def _settle(self, canvas: Canvas, cache: SpanCache, edges: Edges, rule: Rule, is_draft: bool = False) -> Passes:
        """The spans of the reply in turn, up to the first that holds an end token."""
        written = first = len(self._prompt)
        for count in range(len(self._prompt_edges) + 1, len(edges) + 1):
            stop = edges[count - 1]
            for is_settled in canvas.settle(cache, edges[:count], rule):
                final = canvas.tokens[written:stop] if is_settled and not is_draft else []
                written += len(final)
                shown = canvas.tokens[first : stop if self.draft is None else None]
                self.provisional = self._cut(shown)[written - first :]
                yield None if is_settled is None else final
            if any(token in self._end_ids for token in canvas.tokens[first:stop]):
                return

    def _canvas(self, reply: list[int]) -> Canvas:
        return Canvas(self._prompt, reply, self._special.mask_token, self._sampler)

    def _cut(self, reply: list[int]) -> list[int]:
        """After its first end token, or at the canvas's length."""
        ends = (at + 1 for at, token in enumerate(reply) if token in self._end_ids)
        return reply[: min(next(ends, self._length), self._length)]
