"""Rings on treespec's GPU kernels. Each must give the very bits of a cache that keeps every slot."""

import random
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest

import treespec
from checkpoints import quick_export, random_ids
from gemma4_checkpoints import FULL, SLIDING, make_gemma4
from gpu_models import large, path_to, random_tree, wide_checkpoint
from gpu_sequences import next_bits, opened
from hybrid_checks import prefill
from treespec.backends.base import Batch, TreeBatch
from treespec.backends.checkpoints import Priority
from treespec.backends.nvidia import regions
from treespec.backends.nvidia.startup.check import tolerance_for
from treespec.backends.nvidia.startup.reference import backend_error
from treespec.backends.nvidia.startup.shared_check import logits_bits
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import GPU_RINGS, Manifest
from treespec.errors import BackendError
from treespec_trt.cache import CacheKernels

NATIVE, RING, CAPACITY = "cuda-native", 384, 1000
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"head_dim": 32, "sliding_window": 24, "max_position_embeddings": 1200}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """Call it with a family, for a bundle with rings and one without, as earlier releases wrote them."""

    def make(family):
        folder = tmp_path_factory.mktemp("rings") / "model"
        if family == "gemma4":  # its two layers' caches differ in size
            make_gemma4(folder, "wide_heads", layer_types=[SLIDING, FULL], global_head_dim=64, **SMALL)
        else:
            wide_checkpoint(folder, family, **SMALL, num_hidden_layers=2)
        shapes = Manifest.kv_shapes
        with mock.patch.object(Manifest, "kv_shapes", lambda *at: [each._replace(ring=0) for each in shapes(*at)]):
            whole = quick_export(folder, "int8", name="whole", backends=[NATIVE])
        return quick_export(folder, "int8", backends=[NATIVE]), Bundle.open(whole.folder)

    return cache(make)


class Twins:
    """A conversation that runs twice: with a ring, and with whole caches."""

    def __init__(self, backends, length):
        """Begin after `length` tokens whose keys and values are random, which saves emulating their passes."""
        self.ring, self.whole = self.caches = [backend.new_cache() for backend in backends]
        generator, groups = np.random.default_rng(length), backends[1]._regions.groups
        shapes = [(each.shape.planes, length, each.shape.head_dim) for each in groups]
        slots = [generator.normal(0, 0.5, shape).astype(np.float16).view(np.uint8) for shape in shapes]
        self.whole.append_slots(tokens := random_ids(length, length), slots)
        # Each layer has planes for its keys and values, and the sliding layers come first.
        planes, count = [plane for each in slots for plane in each], backends[0]._regions.ring_groups[0].shape.planes
        self.ring.append_slots(tokens, [np.array(planes[count:])] if planes[count:] else [])
        self.ring.ring_start = start = max(length - RING, 0)
        in_ring = np.array(planes[:count])[:, start:]
        pieces = np.split(in_ring, [-start % RING] if start else [], axis=1)
        self.ring.write_ring(start, length, np.concatenate([piece.ravel() for piece in pieces]))

    def propose(self, generator):
        """Return a chunk of a prompt or a tree, and the path that is to be committed."""
        start = len(self.ring.tokens)
        if generator.random() < 0.3:
            size = int(generator.integers(20, 70))
            return Batch.causal(generator.integers(256, size=size).tolist(), start, size - 1), range(size)
        tree = random_tree(generator, int(generator.integers(1, 14)))
        return TreeBatch(tree, start, 1.0), path_to(tree, len(tree) - 1)


def run_together(backends, members, batches):
    """Run the batches in one pass with rings, and one by one without."""
    pairs = [(batch, each.ring) for batch, each in zip(batches, members, strict=True)]
    results = backends[0].forward_many(pairs) if len(pairs) > 1 else [backends[0].forward(*pairs[0])]
    found = [logits_bits(logits) for logits in results]
    assert found == [
        logits_bits(backends[1].forward(batch, each.whole)) for batch, each in zip(batches, members, strict=True)
    ]


@pytest.mark.parametrize(
    ("family", "name", "count", "steps", "seed"),
    [
        ("gemma4", NATIVE, 2, 14, 0),
        *(large("gemma4", NATIVE, count, 120, seed) for seed, count in enumerate((1, 2, 8), 1)),
        large("gemma4", "tensorrt", 2, 120, 4),
        large("mistral", NATIVE, 2, 120, 5),
        large("mistral", "tensorrt", 1, 60, 6),
        large("gemma2", NATIVE, 3, 60, 7),
        large("gemma3_text", NATIVE, 1, 60, 8),
    ],
)
def test_trees_rewinds_copies_and_swaps_give_the_bits_of_whole_caches(
    require, bundles, family, name, count, steps, seed
):
    require(name)
    choices, generator, (with_rings, whole) = random.Random(seed), np.random.default_rng(seed), bundles(family)
    assert GPU_RINGS in with_rings.manifest.requires and GPU_RINGS not in whole.manifest.requires
    with opened(with_rings, name, count, capacity=CAPACITY) as first, opened(whole, capacity=CAPACITY) as second:
        backends, restored = (first, second), 0
        everyone = [Twins(backends, length) for length in (RING - 4, RING + 30, 2 * RING - 9)]
        assert everyone[0].ring.ring.slots == RING and everyone[0].whole.ring is None
        for _ in range(steps):
            members = choices.sample(everyone, choices.randint(1, min(first.max_sequences, 3)))
            for each in members:
                # The oldest point that the ring still serves, which the next pass has to save as a checkpoint.
                oldest = min(each.ring.ring_start + each.ring.ring.window, len(each.ring.tokens))
                each.ring.checkpoints.pins = {oldest: Priority.NEEDED}
            batches, paths = zip(*(each.propose(generator) for each in members), strict=True)
            run_together(backends, members, batches)
            one, other = choices.sample(everyone, 2)
            if one not in members:  # it may swap out a cache that has pending tokens
                assert next_bits(first, one.ring) == next_bits(second, one.whole)
            for each, path in zip(members, paths, strict=True):
                each.ring.commit(path)
                each.whole.commit(path)
            length, saved = len(other.ring.tokens), [*other.ring.checkpoints.states]
            length = choices.choice(
                saved if saved and choices.random() < 0.4 else range(max(length - 20, 0), length + 1)
            )
            length = min(length, CAPACITY - 150)
            if other.ring.restorable(length) == length:
                restored += other.ring.ring.window_start(length) < other.ring.ring_start
                for own, source in zip(one.caches, other.caches, strict=True):
                    own.copy_prefix(source, length) if length % 3 == 0 else source.truncate(length)
        assert restored  # some went back to a checkpoint
        for each in everyone:
            assert next_bits(first, each.ring) == next_bits(second, each.whole)


def test_padding_that_wraps_counts_as_overwriting_even_if_no_token_does(simulate, bundles):
    simulate()
    with opened(bundles("gemma4")[0], capacity=RING) as backend:
        cache = backend.new_cache()
        prefill(backend, cache, random_ids(5))
        expected = next_bits(backend, cache)
        cache.tokens += [0] * (RING - 10)
        backend.forward(Batch.causal([1] * 5, RING - 5), cache)  # padded to 8, so it overwrites slots 0 to 2
        prefill(backend, cache, random_ids(5)[cache.truncate(5) :])
        assert next_bits(backend, cache) == expected
        with pytest.raises(BackendError, match="do not fit"):
            cache.write_ring(0, 5, cache.read_ring(0, 4))


@pytest.mark.large
@pytest.mark.parametrize("family", ["gemma4", "mistral"])
def test_a_prompt_that_is_longer_than_the_ring_comes_back_from_disk(simulate, bundles, tmp_path, family):
    simulate(packages={})
    prompt, replies = bytes(97 + each % 26 for each in random_ids(500)).decode(), []
    for bundle, folder in zip((*bundles(family), bundles(family)[0]), (tmp_path, None, tmp_path), strict=True):
        with treespec.load(bundle.folder, backend=NATIVE, context=600, cache_dir=folder) as model:
            replies.append(model.generate(prompt, raw=True, max_tokens=12, temperature=1.0, seed=1, budget=3))
    assert replies[0].token_ids == replies[1].token_ids == replies[2].token_ids
    assert [reply.cached_tokens for reply in replies] == [0, 0, 480]


@pytest.mark.large
def test_the_check_commits_a_path_across_the_ring_s_end(simulate, bundles, monkeypatch):
    simulate()
    bundle = bundles("mistral")[0]
    with opened(bundle, capacity=1200) as backend:
        error = backend_error(backend, bundle)
    # These kernels move the right slots only at the start of the text.
    monkeypatch.setattr(regions, "CacheKernels", lambda shape, *rest: CacheKernels(replace(shape, ring=352), *rest))
    with opened(bundle, capacity=1200) as backend:
        assert error < tolerance_for(NATIVE, bundle) and backend_error(backend, bundle) > 2 * error
