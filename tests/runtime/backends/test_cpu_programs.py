"""Forward passes that launch the CPU kernels directly, against the same bundles' ONNX graphs."""

import random
import threading
from contextlib import closing

import numpy as np
import pytest
from scipy.special import logsumexp

import treespec
from checkpoints import edit_tensors, make_checkpoint, quick_export, random_ids
from drafter_checkpoints import make_drafter
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_mxfp4_gpt_oss
from gpu_models import FAMILIES, wide_checkpoint
from treespec.backends.base import TOP_LOGITS, Batch, TreeBatch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.direct import DirectExecutor
from treespec.backends.cpu.threads import CpuThreads, ThreadCount
from treespec.bundle.manifest import NATIVE, graph_file
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.tree import Tree
from treespec.errors import BackendError


def open_both(bundle, capacity):
    graphs = {part: (bundle.folder / graph_file(NATIVE, part)).read_bytes() for part in bundle.manifest.parts}
    direct, through_onnx = CpuBackend(bundle, capacity, 3), CpuBackend(bundle, capacity, 1, graphs=graphs)
    assert isinstance(direct._executor, DirectExecutor) and not isinstance(through_onnx._executor, DirectExecutor)
    return direct, through_onnx


def prefill(backend, ids, **changes):
    logits = backend.forward(Batch.causal(ids, 0)._replace(**changes), cache := backend.new_cache())
    cache.commit(range(len(ids)))
    return logits, cache


@pytest.mark.parametrize("family", FAMILIES)
def test_a_program_computes_what_the_graph_does(tmp_path, family):
    bundle, ids = quick_export(wide_checkpoint(tmp_path / "model", family), "int4"), random_ids(200)
    own, expected = (prefill(backend, ids, logits_start=3)[0].all_logits for backend in open_both(bundle, 200))
    assert own.shape == expected.shape
    if family == "llama":  # its graph leaves only the final norm to ONNX Runtime
        assert np.median(np.abs(own - expected)) < 1e-6
    # Norms round differently, and now and then that moves an int8 activation by one.
    assert np.median(np.abs(own - expected)) < 0.01 * expected.std()


@pytest.mark.parametrize("name", ["per_layer", "experts", "gpt-oss"])
def test_the_programs_of_gemma_4_and_gpt_oss_compute_what_their_graphs_do(tmp_path, name):
    folder = make_mxfp4_gpt_oss(tmp_path / "model")[0] if name == "gpt-oss" else make_gemma4(tmp_path / "model", name)
    backends = open_both(quick_export(folder, "int4"), 600)
    caches, ids = [backend.new_cache() for backend in backends], random_ids(600)
    short = [[prefill(backend, ids[at : at + 3])[0].all_logits for at in range(9)] for backend in backends]
    assert np.median(np.abs(np.subtract(*short))) < 1e-5
    # In a longer text, some int8 activation is sure to be rounded the other way.
    for start in range(0, 600, 120):  # round the ring
        batch = Batch.causal(ids[start : start + 120], start, 3)
        own, expected = (
            backend.forward(batch, cache).all_logits for backend, cache in zip(backends, caches, strict=True)
        )
        assert np.median(np.abs(own - expected)) < 0.06 * expected.std()
        for cache in caches:
            cache.commit(range(120))


def test_tokens_without_logits_skip_the_layers_that_share_a_cache_and_no_bit_changes(tmp_path, monkeypatch):
    with closing(CpuBackend(quick_export(make_gemma4(tmp_path / "model"), "int4"), 100, 2)) as backend:
        ids, rows, run = random_ids(70), [], backend._threads.run
        whole, other = (prefill(backend, each)[0].all_logits for each in (ids, ids[:9]))
        monkeypatch.setattr(backend._threads, "run", lambda *given: rows.append(given[2].rows) or run(*given))
        for start in (1, 37, 69):
            assert np.array_equal(prefill(backend, ids, logits_start=start)[0].all_logits, whole[start:])
        batches = [Batch.causal(ids[:9], 0, 4), Batch.causal(ids, 0, 60)]
        short, long = backend.forward_many([(batch, backend.new_cache()) for batch in batches])
    assert np.array_equal(short.all_logits, other[4:]) and np.array_equal(long.all_logits, whole[60:])
    assert rows == [70, 69, 70, 33, 70, 1, 79, 19]


@pytest.mark.parametrize("name", ["dflash", "domino", "dspark"])
def test_a_block_drafters_program_computes_what_its_graph_does(tmp_path, name):
    target = wide_checkpoint(tmp_path / "target")
    bundle = quick_export(target, "int8", drafter=make_drafter(tmp_path / "drafter", target, name))
    own, expected = (
        backend.draft(5, BeamSearchConfig(0, 3), prefill(backend, random_ids(20))[1])
        for backend in open_both(bundle, 40)
    )
    for ours, theirs in [(own.hidden(), expected.hidden()), (own.values, expected.values)]:
        assert np.abs(ours - theirs).mean() < 0.03 * theirs.std()
    np.testing.assert_allclose(own.logsumexps, [logsumexp(own.full(row)) for row in range(3)], rtol=1e-5)


def random_batch(generator, start):
    """A chunk of a prompt, or a tree."""
    tokens = generator.sample(range(256), generator.randint(1, 20))
    if generator.random() < 0.5:
        return Batch.causal(tokens, start, generator.randrange(len(tokens)))
    tree = Tree.root(tokens[0])
    for token in tokens[1:]:
        tree.add(generator.randrange(len(tree)), token, 0.5)
    return TreeBatch(tree, start, 0.7)


@pytest.mark.parametrize("family", FAMILIES)
def test_batches_that_share_a_pass_get_the_bits_that_they_would_alone(tmp_path, family):
    generator = random.Random(family)
    with closing(CpuBackend(quick_export(wide_checkpoint(tmp_path / "model", family), "int4"), 250, 2)) as backend:
        shared, alone = ([backend.new_cache() for _ in range(5)] for _ in range(2))
        for _ in range(12):
            chosen = generator.sample(range(5), generator.randint(2, 5))
            batches = [random_batch(generator, len(shared[index].tokens)) for index in chosen]
            results = backend.forward_many([(batch, shared[at]) for batch, at in zip(batches, chosen, strict=True)])
            for index, batch, logits in zip(chosen, batches, results, strict=True):
                expected = backend.forward(batch, alone[index])
                assert np.array_equal(logits.all_logits, expected.all_logits)
                assert np.array_equal(logits.ids, expected.ids) and logits.logsumexp(0) == expected.logsumexp(0)
                for cache in (shared[index], alone[index]):
                    cache.commit(np.flatnonzero(batch.attention_mask[-1]).tolist())
        assert [cache.tokens for cache in shared] == [cache.tokens for cache in alone]


@pytest.mark.parametrize(("value", "words"), [(np.nan, "not finite"), (65504, "")])
def test_a_batch_that_fails_in_a_shared_pass_harms_no_other(bundle, value, words):
    with closing(CpuBackend(bundle, 64, 2)) as backend:
        caches = [prefill(backend, random_ids(20)[skipped:][:10])[1] for skipped in (0, 1, 0)]
        caches[1].overwrite(10, value)
        if not words:  # its own tokens overflow the cache, which ends the pass early
            run_many = backend._executor.run_many

            def overflow(part, batches):
                outputs = run_many(part, batches)
                if any(cache is caches[1] for _, cache in batches):
                    raise RuntimeError("fp16 overflow")
                return outputs

            backend._executor.run_many = overflow
        batch = Batch.causal([1, 2, 3], 10)
        good, bad = backend.forward_many([(batch, caches[0]), (batch, caches[1])])
        assert isinstance(bad, BackendError) and (words or "overflow fp16") in str(bad) and not caches[1].tokens
        assert np.array_equal(good.all_logits, backend.forward(batch, caches[2]).all_logits)
        assert caches[0].pending_tokens == [1, 2, 3]


def test_the_top_logits_are_the_largest_and_the_lower_id_wins_a_tie(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][129:].copy_(tensors["lm_head.weight"][:129]))
    with closing(CpuBackend(quick_export(folder, "int8"), 40, 2)) as backend:
        logits = prefill(backend, random_ids(40))[0]
    expected = np.argsort(-logits.all_logits, axis=1, kind="stable")[:, :TOP_LOGITS]
    assert (logits.ids == expected).all() and (logits.ids[:, 1] == logits.ids[:, 0] + 129).all()
    assert (logits.values == np.take_along_axis(logits.all_logits, expected, 1)).all()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return quick_export(wide_checkpoint(tmp_path_factory.mktemp("wide") / "model"), "int4")


def test_the_number_of_threads_may_change_at_any_pass_without_changing_a_bit(bundle, monkeypatch):
    monkeypatch.setattr("treespec.backends.cpu.threads.default_threads", lambda: 5)
    generator, counts, ids = random.Random(0), set(), random_ids(250)

    def change(count, *_):
        counts.add(count.value)
        count.value = generator.randint(1, 5)

    monkeypatch.setattr(ThreadCount, "record", change)
    with closing(CpuBackend(bundle, 250, 1)) as one, closing(CpuBackend(bundle, 250, CpuThreads(None))) as varying:
        expected, cache = prefill(one, ids)[0].all_logits, varying.new_cache()
        while (start := len(cache.tokens)) < len(ids):
            chunk = ids[start : start + generator.randint(1, 12)]
            logits = varying.forward(Batch.causal(chunk, start), cache).all_logits
            assert logits.tobytes() == expected[start : start + len(chunk)].tobytes()
            cache.commit(range(len(chunk)))
    assert counts == {1, 2, 3, 4, 5}


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "treespec-cpu"}


def test_explicit_threads_are_obeyed_shared_with_the_drafter_and_ended(bundle, monkeypatch):
    monkeypatch.setattr(ThreadCount, "record", lambda *_: pytest.fail("the threads were adapted"))
    before = workers()
    with treespec.load(bundle.folder, drafter=bundle.folder, threads=3) as model:
        model.generate("Hi", max_tokens=8, tree="chain")
        assert len(workers() - before) == 2
    assert not workers() - before


def test_a_pass_runs_even_if_no_thread_can_be_started(bundle, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with closing(CpuBackend(bundle, 9, 1)) as one, closing(CpuBackend(bundle, 9, 4)) as four:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert prefill(four, [1, 2])[0].all_logits.tobytes() == prefill(one, [1, 2])[0].all_logits.tobytes()


def speed_beside(cores, busy_at, seconds=60):
    """Simulate passes beside `busy_at(time)` busy threads. Return the speed as a share of the best fixed count's.

    The system shares the cores evenly, and threads that lose theirs hold each other up.
    """
    count, now, done, best = ThreadCount(cores), 0.0, 0.0, 0.0
    while now < seconds:
        busy = busy_at(now)
        got = count.value * min(cores / (count.value + busy), 1)
        done, best = done + (got if got == count.value else 0.5 * got), best + cores - busy
        count.record(0.03, 0.03 * got, 0.01 * (count.value - 1) * (got < count.value))
        now += 0.03
    return done / best


@pytest.mark.parametrize(("cores", "busy"), [(2, 0), (2, 1), (4, 1), (8, 0), (8, 1), (8, 5), (16, 1), (16, 12)])
def test_the_threads_settle_on_the_free_cores(cores, busy):
    assert speed_beside(cores, lambda _: busy) >= (0.96 if busy else 1)


@pytest.mark.parametrize("cores", [2, 8])
def test_the_threads_come_back_when_the_other_work_ends(cores):
    assert speed_beside(cores, lambda now: (cores - 1) * (10 < now < 30)) > 0.9


@pytest.mark.parametrize(("cpu_s", "stalled_s"), [(0.15, 0.0), (0.24, 0.1)], ids=["coarse clock", "uneven tasks"])
def test_one_sign_of_lost_cores_is_not_enough(cpu_s, stalled_s):
    count = ThreadCount(8)
    for _ in range(100):
        count.record(0.03, cpu_s, stalled_s)
        assert count.value == 8
