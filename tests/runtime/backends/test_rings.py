"""A cache with rings must give the bits of one that keeps every slot, whatever has happened to it."""

import random
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from checkpoints import random_ids
from gpu_models import path_to, random_tree
from ring_models import CONTEXT, RING
from treespec.backends.base import Batch, TreeBatch
from treespec.backends.checkpoints import Priority
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.direct import DirectExecutor
from treespec.backends.cpu.lowering import UnsupportedModelError
from treespec.backends.kv_cache import SLOT_BLOCK
from treespec.backends.prefix_store import PrefixStore, open_cache_folder
from treespec.core.tree import shared_length
from treespec.errors import BackendError
from treespec_export.steps.batch_generate import generate_answers


@pytest.fixture
def backend(request, ring_bundle):
    with closing(CpuBackend(ring_bundle(getattr(request, "param", "gemma3_text")), CONTEXT, 1)) as opened:
        yield opened


@pytest.fixture
def store(tmp_path):
    return PrefixStore(open_cache_folder(tmp_path), b"model")


@contextmanager
def without_rings():
    with patch("treespec.backends.cpu.native.find_ring", return_value=None):
        yield


def whole_cache(backend):
    with without_rings():
        return backend.new_cache()


def extend(backend, cache, text, store=None):
    """Compute as much of a text as the cache lacks."""
    for start in range(cache.truncate(shared_length(cache.tokens, text)), len(text), 128):
        chunk = text[start : start + 128]
        backend.forward(Batch.causal(chunk, start, len(chunk) - 1), cache)
        cache.commit(range(len(chunk)))
        if store:
            store.save_new(cache)
    return cache


def next_logits(backend, cache):
    cache.commit([])
    return backend.forward(Batch.causal([5], len(cache.tokens)), cache).values.tobytes()


def assert_goes_on_exactly(backend, cache):
    assert next_logits(backend, cache) == next_logits(backend, extend(backend, whole_cache(backend), cache.tokens))


class Walk:
    """Random operations on a few caches. Each has a twin without a ring, which runs the same passes."""

    def __init__(self, backend, store, seed):
        self.backend, self.store, self.random, self.numpy = (
            backend,
            store,
            random.Random(seed),
            np.random.default_rng(seed),
        )
        self.twins = {backend.new_cache(): whole_cache(backend) for _ in range(3)}
        self.probes, self.seen = (backend.new_cache(), whole_cache(backend)), set()

    def step(self):
        cache, other = self.random.sample(list(self.twins), 2)
        if len(cache.tokens) > CONTEXT - 600:
            cache.truncate(CONTEXT // 2)
        action = self.random.choice(
            [self.prefill] * 3 + [self.verify] * 2 + [self.pin, self.rewind, self.copy, self.restore]
        )
        action(cache, other)
        self.run(cache, Batch.causal([5], len(cache.tokens)))
        cache.commit([])
        self.probe(cache)

    def probe(self, cache):
        """Go on from the earliest point that the cache claims to have in its ring, which has no slot to spare."""
        point = len(cache.tokens)
        while point > 1 and cache.restorable(point - 1) == point - 1:
            point -= 1
        for probe, source in zip(self.probes, (cache, self.twins[cache]), strict=True):
            probe.copy_prefix(source, point)
        assert len({next_logits(self.backend, probe) for probe in self.probes}) == 1

    def run(self, cache, batch):
        twin = self.twins[cache]
        if not cache.pending_tokens:
            extend(self.backend, twin, cache.tokens)
        found, expected = (self.backend.forward(batch, each).values.tobytes() for each in (cache, twin))
        assert found == expected

    def prefill(self, cache, _):
        size = self.random.choice([self.random.randint(1, 256), 256])
        self.run(cache, Batch.causal(self.random.choices(range(256), k=size), len(cache.tokens), size - 1))
        for each in (cache, self.twins[cache]):
            each.commit(range(size))
        self.store.save_new(cache)

    def verify(self, cache, _):
        """Run a tree in two passes, and commit a path through it or nothing."""
        tree = random_tree(self.numpy, self.random.choice([8, 40, 256]))
        first = self.random.randrange(1, len(tree))
        self.run(cache, TreeBatch(tree.prefix(first), len(cache.tokens), 1))
        self.run(cache, TreeBatch(tree, len(cache.tokens), 1, first=first))
        cache.commit(path_to(tree, self.random.randrange(len(tree))) if self.random.random() < 0.8 else [])

    def pin(self, cache, _):
        cache.checkpoints.pins[max(len(cache.tokens) + self.random.randint(-60, 200), 0)] = Priority.SHARED

    def point_in(self, cache):
        """Choose a length, often at the edge of what the ring has or at a pin."""
        edge = cache.ring_start + cache.ring.window + self.random.randint(-1, 1)
        point = self.random.choice([edge, edge, self.random.randint(0, len(cache.tokens)), *cache.checkpoints.pins])
        return min(point, len(cache.tokens))

    def note_source(self, cache, point):
        if cache.ring_start and (start := cache.ring.window_start(cache.restorable(point))):
            self.seen.add("checkpoint" if start < cache.ring_start - SLOT_BLOCK else "ring")
        return point

    def rewind(self, cache, _):
        point, text = self.note_source(cache, self.point_in(cache)), list(cache.tokens)
        assert cache.restorable(point) == cache.truncate(point) <= point and cache.tokens == text[: len(cache.tokens)]

    def copy(self, cache, source):
        cache.copy_prefix(source, point := self.note_source(source, self.point_in(source)))
        assert cache.tokens == source.tokens[: source.restorable(point)]

    def restore(self, cache, source):
        self.store.save(source)
        prompt = source.tokens[: self.random.choice([len(source.tokens), self.point_in(source)])]
        for path in self.random.choices(files, k=2) if (files := sorted(self.store._folder.glob("*"))) else ():
            path.write_bytes(b"damaged")
        before = cache.truncate(shared_length(cache.tokens, prompt) * self.random.randint(0, 1))
        self.store.restore(cache, prompt)
        assert cache.tokens == prompt[: len(cache.tokens)]
        if len(cache.tokens) > before + RING:
            self.seen.add("disk")


@pytest.mark.parametrize(
    "backend",
    ["gemma2", "gemma3_text", "mistral", "gemma4", pytest.param("gpt_oss", marks=pytest.mark.large)],
    indirect=True,
)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.large) for seed in range(1, 4))])
def test_random_operations_give_the_bits_of_a_whole_cache(backend, store, seed, monkeypatch):
    if backend.new_cache().ring.window % 2:  # so that these caches grow, as on Windows
        monkeypatch.setattr("treespec.backends.cpu.kv_cache._FIRST_SLOTS", 32)
    walk, steps = Walk(backend, store, seed), 0
    while steps < 40 or walk.seen != {"ring", "checkpoint", "disk"}:
        walk.step()
        steps += 1
        assert steps < 2000


def test_the_operators_of_the_onnx_graph_wrap_too(ring_bundle, monkeypatch):
    def refuse(*_):
        raise UnsupportedModelError

    monkeypatch.setattr(DirectExecutor, "__init__", refuse)
    with closing(CpuBackend(ring_bundle("gemma3_text"), CONTEXT, 1)) as backend:
        cache = extend(backend, backend.new_cache(), random_ids(900))
        assert cache.ring_start and backend.max_sequences == 1
        assert_goes_on_exactly(backend, cache)


def test_a_text_that_fits_the_ring_can_go_back_anywhere_and_saves_nothing(backend):
    cache = backend.new_cache()
    cache.checkpoints.pins = {20: Priority.SHARED, 200: Priority.NEEDED}
    extend(backend, cache, random_ids(RING))
    assert [cache.restorable(length) for length in range(RING + 1)] == list(range(RING + 1))
    assert not cache.checkpoints.states


def test_a_pinned_window_is_saved_by_the_pass_that_would_overwrite_it_even_if_that_commits_nothing(backend):
    cache = backend.new_cache()
    cache.checkpoints.pins = {500: Priority.NEEDED, 505: Priority.NEEDED}
    extend(backend, cache, random_ids(500 - cache.ring.window + RING - 10))
    for size, saved in ((10, []), (11, [500]), (100, [500])):
        backend.forward(Batch.causal([7] * size, len(cache.tokens)), cache)
        cache.commit([])
        assert list(cache.checkpoints.states) == saved
    assert cache.checkpoints.states[500].nbytes <= cache.checkpoint_bytes(len(cache.tokens))
    assert (cache.restorable(499), cache.truncate(505)) == (0, 500) and cache.restorable(499) == 0
    assert_goes_on_exactly(backend, cache)


def test_more_uncommitted_tokens_than_the_ring_has_room_for_are_refused_and_harm_nothing(backend):
    cache = extend(backend, backend.new_cache(), random_ids(100))
    with pytest.raises(BackendError, match="room for 339 uncommitted tokens, and not for 340"):
        backend.forward(Batch.causal([7] * 340, 100), cache)
    assert cache.restorable(1) == 1
    assert_goes_on_exactly(backend, cache)


def test_a_batch_of_answers_that_outgrows_the_ring_is_what_each_prompt_gets_alone(backend):
    prompts = [[1] * 130 + random_ids(70, seed) for seed in range(6)]
    for answer in generate_answers(backend, prompts, 5, ()):
        alone = backend.forward(Batch.causal(answer.prompt + answer.tokens[:-1], 0, 130), whole_cache(backend))
        assert np.array_equal(answer.logits, alone.values)


@pytest.mark.parametrize("backend", ["mistral", "gemma4"], indirect=True)
def test_memory_stops_growing_in_sliding_layers(backend):
    cache, whole = (extend(backend, each, random_ids(1024)) for each in (backend.new_cache(), whole_cache(backend)))
    allocated = sum(array.nbytes for array in cache.graph_inputs.values())
    assert cache.bytes_for(CONTEXT) == allocated and cache.bytes_for(RING) == whole.bytes_for(RING)
    assert cache.nbytes == whole.nbytes - (1024 - RING) * cache.ring.token_bytes


def test_the_manifest_gives_the_size_of_a_cache(ring_bundle):
    bundle = ring_bundle("gemma4")
    with closing(CpuBackend(bundle, CONTEXT, 1)) as backend:
        for cache, has_rings in ((backend.new_cache(), True), (whole_cache(backend), False)):
            allocated = sum(array.nbytes for array in cache.graph_inputs.values())
            assert bundle.manifest.cache_bytes(CONTEXT, has_rings=has_rings) == allocated


def test_the_cache_of_gemma_4_31b_takes_at_most_1_8_gb_at_8192_tokens(ring_bundle):
    manifest = ring_bundle("gemma4").manifest
    sliding, full = (
        replace(layer, attention=replace(layer.attention, kv_heads=heads, head_dim=size, window=window))
        for layer, heads, size, window in zip(manifest.layers, (16, 4), (256, 512), (1024, 0), strict=False)
    )
    large = replace(manifest, layers=([sliding] * 5 + [full]) * 10)
    assert large.cache_bytes(8192) <= 1.8e9 < 7.3e9 < large.cache_bytes(8192, has_rings=False)


@pytest.mark.parametrize("backend", ["gemma3_text", "mistral"], indirect=True)
def test_the_disk_restores_the_start_the_pinned_points_and_the_end_of_a_long_text(backend, store):
    text, source = random_ids(1700), backend.new_cache()
    source.checkpoints.pins = {800: Priority.SHARED, 1500: Priority.NEEDED}
    store.save(extend(backend, source, text, store))
    for shared, expected in ((40, 32), (500, RING), (800, 800), (1200, 800), (1500, 1472), (1700, 1696)):
        store.restore(cache := backend.new_cache(), text[:shared], recomputed=1)
        assert cache.tokens == text[:expected] and cache.restorable(expected - 1) == expected - 1
        assert_goes_on_exactly(backend, cache)


@pytest.mark.parametrize("backend", ["gemma3_text", "mistral"], indirect=True)
def test_caches_with_and_without_rings_never_read_each_others_files(backend, store):
    makers = (backend.new_cache, lambda: whole_cache(backend))
    for seed, (writer, reader) in enumerate((makers, makers[::-1])):
        store.save(extend(backend, writer(), text := random_ids(100, seed)))
        for new_cache, expected in ((reader, 0), (writer, 96)):
            store.restore(cache := new_cache(), text)
            assert len(cache.tokens) == expected
