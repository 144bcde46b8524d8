"""A drafter's reduced head against the whole head, on the CPU and in the GPU's kernels."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treespec
from checkpoints import quick_export
from drafter_checkpoints import make_drafter
from gpu_models import wide_checkpoint
from hybrid_checkpoints import make_hybrid
from internals import loaded_of
from treespec.backends import reduced_head
from treespec.backends.base import Batch, TreeBatch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.tree import Tree
from treespec.utils.progress import no_progress

NATIVE, VOCAB, FREQUENT, MAX_ADDED = "cuda-native", 258, 128, 32


@pytest.fixture(autouse=True)
def small_head(monkeypatch):
    monkeypatch.setattr(reduced_head, "_MIN_FREQUENT", FREQUENT)
    monkeypatch.setattr(reduced_head, "_MAX_ADDED", MAX_ADDED)
    monkeypatch.setattr(reduced_head, "_MAX_RARE", 1)


@pytest.fixture(params=["cpu", NATIVE])
def backend_name(request):
    if request.param == NATIVE:
        request.getfixturevalue("simulate")(packages={})
    return request.param


@pytest.fixture
def backend(backend_name, tmp_path):
    target = wide_checkpoint(tmp_path / "target")
    drafter = make_drafter(tmp_path / "drafter", target, "dflash")
    with start(backend_name, quick_export(target, "int4", drafter=drafter, backends=[backend_name])) as opened:
        yield opened


def start(backend_name, bundle):
    if backend_name == NATIVE:
        return closing(PreparedBackend.prepare(NATIVE, bundle, 160, find_gpu(), no_progress).open())
    return closing(CpuBackend(bundle, 160, 2))


def scored_count(logits):
    return np.count_nonzero(logits.full(0) > -1e20)


@settings(max_examples=20)
@given(chunks=st.lists(st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=20), min_size=1, max_size=6))
def test_it_scores_frequent_and_seen_tokens_as_the_whole_head_does(backend, chunks):
    cache, seen = backend.new_cache(), set()
    for chunk in chunks:
        batch = Batch.causal(chunk, len(cache.tokens))
        whole = np.stack([*map(backend.forward(batch, cache).full, range(len(chunk)))])
        cache.truncate(len(cache.tokens))
        reduced = backend.forward(batch._replace(reduced_head=True), cache)
        cache.commit(range(len(chunk)))
        seen |= set(chunk)
        assert (whole > -1e20).all() and (reduced.values == np.take_along_axis(whole, reduced.ids, 1)).all()
        needed = {*range(FREQUENT), *(seen if sum(token >= FREQUENT for token in seen) <= MAX_ADDED else chunk)}
        for row, ids in enumerate(reduced.ids.tolist()):
            assert whole[row, [*needed - set(ids)]].max() <= reduced.values[row, -1]
            if backend.name == "cpu":  # a GPU also scores the tokens that share a tile with those
                assert set(ids) <= {*range(FREQUENT), *seen}


@pytest.mark.parametrize(("token", "count"), [(200, VOCAB), (7, FREQUENT)])
def test_a_text_of_rare_tokens_gets_the_whole_head(backend, monkeypatch, token, count):
    monkeypatch.setattr(reduced_head, "_MAX_RARE", 1 / 3)
    backend.forward(Batch.causal([token] * 50, 0), cache := backend.new_cache())
    cache.commit(range(50))
    assert scored_count(backend.forward(Batch.causal([7], 50)._replace(reduced_head=True), cache)) == count


def test_a_block_drafter_scores_the_tokens_of_the_models_passes(backend):
    cache, search = backend.new_cache(), BeamSearchConfig(0, 2, reduced_head=True)
    counts = []
    for text in ([5, 6, 7], [200]):
        backend.forward(Batch.causal(text, len(cache.tokens)), cache)
        cache.commit(range(len(text)))
        whole = np.stack([*map(backend.draft(9, BeamSearchConfig(0, 2), cache).full, range(2))])
        reduced = backend.draft(9, search, cache)
        assert (reduced.values[:2] == np.take_along_axis(whole, reduced.ids[:2], 1)).all()
        counts.append(scored_count(reduced))
    assert counts[0] < counts[1] < VOCAB


def test_an_mtp_head_scores_frequent_and_seen_tokens_as_the_whole_head_does(backend_name, tmp_path):
    folder = make_hybrid(tmp_path / "model", mtp=True, layer_types=["linear_attention", "full_attention"])
    with start(backend_name, quick_export(folder, "int4", backends=[backend_name])) as backend:
        text = [5, *range(200, 216)]
        backend.forward(Batch.causal(text, 0), cache := backend.new_cache())
        cache.commit(range(len(text)))
        batch = TreeBatch(Tree.root(9), len(text), 1.0)
        whole = backend.forward_mtp(batch, cache).full(0).copy()
        reduced = backend.forward_mtp(batch._replace(reduced_head=True), cache)
        assert scored_count(reduced) < VOCAB and (reduced.values[0] == whole[reduced.ids[0]]).all()
        assert whole[[*{*range(FREQUENT), *text} - set(reduced.ids[0].tolist())]].max() <= reduced.values[0, -1]


@pytest.mark.parametrize("name", ["domino", "itself"])
def test_only_auto_reduces_a_drafters_head(tmp_path, backend_name, name):
    target = wide_checkpoint(tmp_path / "target")
    drafter = target if name == "itself" else make_drafter(tmp_path / "drafter", target, name)
    bundle = quick_export(target, "int8", drafter=drafter, backends=[backend_name])
    with treespec.load(bundle.folder, backend=backend_name, context=256) as model:
        decoder, plain = loaded_of(model).decoder, model.generate("Hi", max_tokens=12, tree="off").token_ids
        for rule in ("chain", "dominotree", "auto"):
            assert model.generate("Hi", max_tokens=12, tree=rule, budget=6).token_ids == plain
            (cache,) = (decoder.neural if name == "itself" else decoder).caches.caches
            assert (cache.reduced_head.head is not None) == (rule == "auto")
