"""Several sequences on one GPU backend: each must get the bits that it gets alone, wherever its cache has been."""

import shutil
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pytest

import treespec
from checkpoints import make_checkpoint, quick_export, random_ids
from drafter_checkpoints import make_drafter
from gpu_models import path_to, random_tree, wide_checkpoint
from gpu_sequences import CAPACITY, assert_each_is_as_alone, block_bits, interleave, next_bits, opened, prefilled
from internals import loaded_of
from treespec.backends.base import Batch, TreeBatch
from treespec.backends.nvidia.regions import LEAST_HEADROOM
from treespec.backends.nvidia.startup.shared_check import logits_bits, shares_exactly
from treespec.core.beam_search import BeamSearchConfig
from treespec.errors import BackendError

NATIVE = "cuda-native"
SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2}
COPIES_THROUGH_HOST = "cuMemcpy2DAsync"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """A model with a sliding window in one layer, and a block drafter."""
    folder = tmp_path_factory.mktemp("shared")
    target = wide_checkpoint(folder / "target", "qwen2", **SMALL | {"sliding_window": 40})
    return quick_export(target, "int4", drafter=make_drafter(folder / "drafter", target, "dflash"), backends=[NATIVE])


@pytest.mark.parametrize(("seed", "regions", "may_share"), [(0, 8, True), (1, 3, True), (2, 3, False), (3, 1, False)])
def test_any_interleaving_gives_each_sequence_the_bits_that_it_gets_alone(gpu, bundle, seed, regions, may_share):
    with opened(bundle, regions=regions, may_share=may_share) as backend:
        conversations = interleave(backend, seed, 14 if may_share else 24, draft=block_bits)
        assert bool(backend._shared_passes) == may_share
    with opened(bundle, regions=1, may_share=False) as backend:
        assert_each_is_as_alone(backend, conversations)


@pytest.mark.parametrize("name", ["tensorrt", "tensorrt-rtx", "cuda"])
def test_the_other_backends_take_turns_and_restore_prefixes(simulate, gpu_story_bundle, name):
    simulate()
    with opened(gpu_story_bundle, name, regions=3) as backend:
        assert backend.max_sequences == 1
        assert_each_is_as_alone(backend, interleave(backend, 4, 20))


@pytest.mark.parametrize("model", ["mixture", "diffusion"])
def test_other_kinds_of_model_share_exactly(gpu, data, tmp_path, model):
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "head_dim": 16}
    if model == "mixture":
        folder = make_checkpoint(tmp_path / "model", "qwen3_moe", **experts)
    else:
        folder = shutil.copytree(data / "sorters/small", tmp_path / "model")
    with opened(bundle := quick_export(folder, "int4", backends=[NATIVE])) as backend:
        assert shares_exactly(backend, bundle.manifest) is True


def test_eight_sequences_fill_a_pass_that_is_larger_than_a_cache(gpu, bundle):
    sizes = [1, 130, 17, 33, 1, 65, 3, 6]
    batches = [Batch.causal(random_ids(size + 9)[9:], 0, size - 1) for size in sizes]
    with opened(bundle) as backend:
        together = [*map(logits_bits, backend.forward_many([(batch, backend.new_cache()) for batch in batches]))]
        assert together == [logits_bits(backend.forward(batch, backend.new_cache())) for batch in batches]
        assert (backend.max_sequences, list(backend._shared_passes)) == (8, [256])


def test_running_sequences_stay_on_the_device_and_a_shared_pass_is_one_graph(simulate, bundle):
    device = simulate()
    with opened(bundle) as backend:
        caches = [prefilled(backend, random_ids(3 + each)) for each in range(3)]
        caches.append(backend.new_cache())
        caches[3].copy_prefix(caches[2], 4)
        assert not device.calls[COPIES_THROUGH_HOST]
        for _ in range(2):  # the first round records the graph
            device.calls.clear()
            for cache in caches:
                backend.draft(1, BeamSearchConfig(0, 2), cache)
            tree = random_tree(np.random.default_rng(0), 3)
            backend.forward_many([(TreeBatch(tree, len(cache.tokens), 1.0), cache) for cache in caches])
            for cache in caches:
                cache.commit(path_to(tree, 2))
            next_bits(backend, caches[1])
        once = {"cuCtxSetCurrent": 7, "cuGraphLaunch": 6, "cuStreamSynchronize": 7}
        assert device.calls == once | {"cuMemcpyDtoHAsync": 1}  # `next_bits` fetches a row


def test_caches_that_take_turns_move_within_the_device_while_it_has_room(simulate, gpu_story_bundle):
    device = simulate()
    with opened(gpu_story_bundle, "tensorrt") as backend:
        caches = [prefilled(backend, random_ids(9 + each)) for each in range(3)]
        assert [next_bits(backend, cache) for cache in caches] == [next_bits(backend, cache) for cache in caches]
    assert not device.calls[COPIES_THROUGH_HOST]


def test_the_least_recently_used_cache_is_swapped_out_and_holds_little_more_than_its_tokens(simulate, bundle):
    simulate()
    with opened(bundle, regions=2) as backend:
        old, new = prefilled(backend, random_ids(8)), prefilled(backend, random_ids(60))
        next_bits(backend, old)
        third = prefilled(backend, [1])
        assert [bool(cache.swapped) for cache in (old, new, third)] == [False, True, False]
        third.copy_prefix(new, 20)
        new.truncate(30)
        held = [sum(slots.nbytes for slots in cache.swapped if slots.base is None) for cache in (third, new)]
        assert held == [third.nbytes, new.nbytes] == [20 * new.token_bytes, 30 * new.token_bytes]
    dims = bundle.manifest.parts.values()
    assert new.token_bytes == sum(2 * each.layers * each.kv_heads * each.head_dim * 2 for each in dims)


def test_a_prefix_that_is_restored_in_blocks_on_another_load_gives_the_same_logits(gpu, bundle):
    text, search = random_ids(131), BeamSearchConfig(0, 2)
    with opened(bundle, regions=1) as backend:
        cache = prefilled(backend, text)
        blocks = [cache.read_slots(0, 64)]
        prefilled(backend, [1])  # so the second block is read on the host
        blocks.append(cache.read_slots(64, 128))
        cache.truncate(128)
        expected = next_bits(backend, cache), logits_bits(backend.draft(3, search, cache))
    with opened(bundle, regions=1) as backend:
        cache = backend.new_cache()
        for start, slots in zip((0, 64), blocks, strict=True):
            with pytest.raises(BackendError, match="do not fit"):
                cache.append_slots(text[start : start + 64], [each[1:] for each in slots])
            cache.append_slots(text[start : start + 64], slots)
            prefilled(backend, [1])
        assert (next_bits(backend, cache), logits_bits(backend.draft(3, search, cache))) == expected


def test_a_batch_that_is_not_finite_fails_alone(gpu, bundle):
    with opened(bundle) as backend:
        first, last, spoiled = prefilled(backend, [1, 2, 3]), prefilled(backend, [4, 5]), backend.new_cache()
        spoiled.append_slots([1, 2], [np.full_like(slots, 255) for slots in first.read_slots(0, 2)])  # NaN
        expected = [next_bits(backend, cache) for cache in (first, last)]
        batches = [(Batch.causal([5], len(cache.tokens)), cache) for cache in (first, spoiled, last)]
        before, error, after = backend.forward_many(batches)
        assert [logits_bits(before), logits_bits(after)] == expected
        assert isinstance(error, BackendError) and "not finite" in str(error) and spoiled.used_slots == 0
        for cache in (first, last):
            cache.commit([])
        assert [next_bits(backend, cache) for cache in (first, last)] == expected


def test_further_caches_take_memory_only_when_needed_and_only_while_there_is_room(simulate, bundle):
    device = simulate()
    with opened(bundle) as backend:
        loaded, size = device.machine.memory - device.free_memory, backend._buffers.region_size
    for spare, expected in [(0, 1), (int(LEAST_HEADROOM) + size * 5 // 2, 3)]:
        simulate(memory=loaded + spare)
        with opened(bundle) as backend:
            assert backend.max_sequences == expected

    device, batches = simulate(), [Batch.causal(random_ids(size), 0) for size in (2, 3, 4)]
    with opened(bundle) as backend:
        expected = [logits_bits(backend.forward(batch, backend.new_cache())) for batch in batches]
        assert device.machine.memory - device.free_memory == loaded
        device.machine = replace(device.machine, memory=loaded + int(LEAST_HEADROOM) + size)  # a game has started
        assert [
            *map(logits_bits, backend.forward_many([(batch, backend.new_cache()) for batch in batches]))
        ] == expected
        assert backend.max_sequences == 2


def test_a_swap_that_fails_harms_neither_cache(simulate, bundle):
    device = simulate()
    with opened(bundle, regions=1) as backend:
        caches = [prefilled(backend, random_ids(size)) for size in (5, 9)]
        expected = [next_bits(backend, cache) for cache in caches]
        for turn in (1, 3):  # on the way out, and on the way in
            device.calls.clear()
            device.fails = lambda name, turn=turn: name == COPIES_THROUGH_HOST and device.calls[name] == turn
            with pytest.raises(treespec.TreespecError, match=COPIES_THROUGH_HOST):
                next_bits(backend, caches[0])
            assert [next_bits(backend, cache) for cache in caches] == expected


def test_requests_that_run_together_and_from_disk_get_the_ids_of_each_alone(gpu, bundle, tmp_path):
    prompts, settings = [letter * size for letter, size in zip("abc", (70, 9, 40), strict=True)], {"context": CAPACITY}
    options = {"raw": True, "max_tokens": 8, "temperature": 1.0, "seed": 1, "budget": 3}
    with treespec.load(bundle.folder, backend=NATIVE, cache_dir=tmp_path, **settings) as model:
        streams = [model.stream(prompt, **options) for prompt in prompts]
        events = zip(*zip_longest(*streams), strict=True)
        together = [[*filter(None, each)][-1].reply.token_ids for each in events]
        assert loaded_of(model).backend._shared_passes
    for folder, cached in [(None, False), (tmp_path, True)]:
        with treespec.load(bundle.folder, backend=NATIVE, cache_dir=folder, **settings) as model:
            replies = [model.generate(prompt, **options) for prompt in prompts]
        assert ([reply.token_ids for reply in replies], replies[0].cached_tokens >= 64) == (together, cached)


@pytest.mark.parametrize("fault", [None, "shared cache", "shared crash"])
def test_requests_take_turns_if_only_the_shared_pass_fails_its_check(simulate, bundle, empty_home, caplog, fault):
    simulate(faults={"kernels": fault}, packages={})
    for _ in range(2):  # as it happens, and as it is remembered
        caplog.clear()
        with treespec.load(bundle.folder, context=8) as model:
            assert (model.backend, loaded_of(model).backend.max_sequences) == (NATIVE, 1 if fault else 8)
        assert ("requests take turns" in caplog.text) == bool(fault)
