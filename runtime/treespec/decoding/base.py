"""The `Decoder` protocol, which speculative decoding and diffusion both implement.

A sequence never runs the target model itself. It proposes a forward pass, the scheduler runs it, and the sequence then
accepts the logits.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from treespec.backends.base import Backend, Batch, Logits, TreeBatch
from treespec.backends.cache_pool import CachePool
from treespec.backends.kv_cache import KVCache
from treespec.core.boundaries import NO_BOUNDARIES, Boundaries
from treespec.core.options import Options
from treespec.core.tree import Tree
from treespec.sampling.sampler import Sampler
from treespec.text.prompts import EncodedPrompt, Prompt
from treespec.utils.progress import Progress


@dataclass(frozen=True)
class SequenceSpec:
    """What a decoder is asked to write."""

    prompt: list[int]
    max_tokens: int  # the reply may end sooner, and 0 only prefills. Prompt and reply fit the context together
    end_ids: Collection[int]
    options: Options
    sampler: Sampler
    # What `prompt` was made from, for a drafter that has its own template.
    source: tuple[Prompt, EncodedPrompt] | None = None
    boundaries: Boundaries = NO_BOUNDARIES  # only a hybrid model needs them


class ForwardPass(NamedTuple):
    """A forward pass that a sequence wants to have run."""

    backend: Backend
    batch: Batch | TreeBatch
    cache: KVCache


class Step(NamedTuple):
    """What the whole prefill, or one round after it, adds to a reply. Each step becomes one event."""

    tokens: list[int]  # they are final, but may run past the reply's end
    tree_size: int = 0  # the nodes that were verified, the root included. 0 for a diffusion model
    tree: Tree | None = None  # the verified tree, after a round of speculative decoding
    path: Sequence[int] = ()  # the nodes of that tree at which the tokens were sampled


Proposal = ForwardPass | Step | Exception | None  # a sequence's part of a shared pass. None leaves it out of this one


@dataclass
class SequenceStatus:
    """What a sequence reports besides its tokens. Most fields are those of `Reply` and `Event` with the same names."""

    cached_tokens: int = 0
    prefilled: int | None = None  # during a prefill, the tokens that are in the cache so far
    plain_token_s: float | None = None  # an estimate of the mean time of a token under plain decoding
    # Only a diffusion model sets these.
    provisional: str | None = None
    draft: str | None = None
    passes: int | None = None
    draft_passes: int | None = None


class DecodingSequence(Protocol):
    """The state of one reply. Only the scheduler calls its methods."""

    status: SequenceStatus

    def start(self, progress: Progress) -> None:
        """Acquire KV caches. After a `release`, this resumes the reply, and prefills what the pool has lost."""

    def propose(self) -> ForwardPass | Step:
        """Return the next forward pass, or the next step if that needs none. The caller decides when the reply ends."""

    def accept(self, logits: Logits) -> Step | None:
        """Take the logits of the proposed pass. Return None if the pass only filled a cache."""

    def share_prefix(self, length: int) -> int:
        """During a prefill, prepare for another sequence to copy `length` tokens. Return how many it will get."""

    def release(self) -> None:
        """Give the caches back, so that a later request can reuse their prefix."""


class Decoder(Protocol):
    """Makes one model's sequences, and holds what they share: the KV caches, and all that drafting has learned."""

    default_max_tokens: int | None  # None lets a reply go on until the context is full

    @property
    def pools(self) -> Sequence[CachePool[Any]]:
        """The target model's caches, and then those of any draft model."""

    def new_sequence(self, spec: SequenceSpec) -> DecodingSequence:
        """Make a sequence, or refuse a request that cannot be served. It runs no model, so any thread may call it."""

    def propose_together(self, sequences: Sequence[DecodingSequence]) -> list[Proposal]:
        """Take the place of these sequences' own `propose`, for a pass that they share. The earliest comes first."""

    def record_shared_pass(self, forward_s: float) -> None:
        """Learn how long the proposals of `propose_together` took, if they all went into one forward pass."""

    def reset(self) -> None:
        """Forget all cached text and all learning. No sequence may be holding a cache."""

    def close(self) -> None:
        """Free the caches and whatever was learned."""
