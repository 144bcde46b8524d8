"""With treespec's CPU kernels, a hybrid model's token has the same bits however it is batched or replayed."""

import sys
from contextlib import closing
from itertools import count

import numpy as np
import pytest

from checkpoints import quick_export, random_ids
from hybrid_checkpoints import make_hybrid
from hybrid_checks import path_of, prefill, random_parents
from treespec.backends.base import Batch, TreeBatch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.threads import CpuThreads
from treespec.backends.kv_cache import FILLER_TOKEN
from treespec.core.tree import Tree, parents_of
from treespec.errors import BackendError
from treespec_cpu import load_library
from treespec_cpu.program import Failure, GatedDeltaNet, Head, Program


@pytest.fixture(scope="module", params=["dense", "moe"])
def bundle(tmp_path_factory, request):
    return quick_export(
        make_hybrid(tmp_path_factory.mktemp("bits") / "m", moe=request.param == "moe", mtp=True), "int4"
    )


def random_tree(generator, size):
    tree = Tree.root(int(generator.integers(256)))
    for parent in random_parents(generator, size)[1:]:
        tree.add(parent, int(generator.integers(256)), 1)
    return tree


def last_logits(backend, text):
    """Compute a text in one batch, which needs no replay."""
    return backend.forward(Batch.causal(text, 0, len(text) - 1), backend.new_cache()).all_logits[0]


@pytest.mark.parametrize("kernels", load_library().kernels)
def test_a_node_has_the_bits_of_its_text_whatever_ran_before_or_beside_it(bundle, kernels):
    generator, text = np.random.default_rng(0), random_ids(9)
    with closing(CpuBackend(bundle, 256, 3, kernels)) as backend, closing(CpuBackend(bundle, 256, 1, kernels)) as plain:
        prefill(backend, cache := backend.new_cache(), text)
        for size in (1, 40, 2, 1, 17, 5, 70, 3):
            tree = random_tree(generator, size)
            first = int(generator.integers(size))  # the nodes before it are pending, and the log may have to grow
            if first:
                backend.forward(TreeBatch(tree.prefix(first), len(text), 1.0), cache)
            logits = backend.forward(TreeBatch(tree, len(text), 1.0, first=first), cache).all_logits
            for node in {size - 1, *generator.integers(first, size, 2).tolist()}:
                own = text + [tree.tokens[each] for each in path_of(tree.parents, node)]
                assert logits[node - first].tobytes() == last_logits(plain, own).tobytes()
            cache.commit(path := path_of(tree.parents, int(generator.integers(size))))
            text += [tree.tokens[each] for each in path]
            if size % 2:  # replay outside a pass
                cache.free_log()
        prefill(plain, whole := plain.new_cache(), text)
        assert cache.read_state().tobytes() == whole.read_state().tobytes()


class FailingThreads(CpuThreads):
    """Can end one pass after its first recurrent layer, as a shortage of memory would."""

    fails = False

    def run(self, variant, program, batch, head):
        if not self.fails:
            return super().run(variant, program, batch, head)
        self.fails, end = False, [type(each) for each in program.arguments].index(GatedDeltaNet) + 1
        assert super().run(variant, Program(program.arguments[:end]), batch, Head()) is None
        return Failure.OUT_OF_MEMORY


@pytest.mark.parametrize("fails", [False, True])
def test_a_shared_pass_replays_each_sequence_once_even_if_it_fails_halfway(bundle, fails):
    generator, texts = np.random.default_rng(1), [random_ids(size, size) for size in (30, 2, 11)]
    with closing(CpuBackend(bundle, 64, threads := FailingThreads(2))) as backend:
        caches, trees = [backend.new_cache() for _ in texts], [random_tree(generator, size) for size in (6, 1, 9)]
        for cache, text in zip(caches, texts, strict=True):
            prefill(backend, cache, text)
        threads.fails = fails
        batches = [TreeBatch(tree, len(text), 1.0) for tree, text in zip(trees, texts, strict=True)]
        shared = backend.forward_many(list(zip(batches, caches, strict=True)))
        for logits, tree, text in zip(shared, trees, texts, strict=True):
            own = text + [tree.tokens[node] for node in path_of(tree.parents, len(tree) - 1)]
            assert logits.all_logits[-1].tobytes() == last_logits(backend, own).tobytes()


def interrupt_at(line):
    """Return a trace function that raises KeyboardInterrupt before this line of those that caches and states run."""
    lines = count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.endswith(("kv_cache.py", "recurrent_state.py")) else None

    return trace


@pytest.mark.parametrize("kernels", [None, "onnxruntime"])
def test_a_ctrl_c_at_any_line_of_a_round_leaves_no_state_that_is_not_its_texts(bundle, kernels):
    text, tracing = random_ids(8), sys.gettrace()
    with closing(CpuBackend(bundle, 64, 1, kernels)) as backend:
        states = {}
        for length in (3, 6):
            prefill(backend, cache := backend.new_cache(), text[:length])
            states[length] = cache.read_state()
        for line in count():
            prefill(backend, cache := backend.new_cache(), text[:3])
            sys.settrace(interrupt_at(line))
            try:
                prefill(backend, cache, text[3:6])
                cache.free_log()
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracing)
            if cache.tokens != [FILLER_TOKEN]:
                np.testing.assert_allclose(cache.read_state(), states[len(cache.tokens)], atol=0.05)
        assert line > 30


def test_an_mtp_heads_failure_leaves_the_targets_text(bundle):
    text = random_ids(20)
    with closing(CpuBackend(bundle, 64, 1)) as backend:
        prefill(backend, cache := backend.new_cache(), text[:-1])
        cache.graph_inputs["cache.drafter.0"][1, 0, 0, -1] = np.finfo(np.float16).max  # how an overflow is marked
        with pytest.MonkeyPatch.context() as patch, pytest.raises(BackendError):
            patch.setattr(CpuThreads, "run", lambda *_: Failure.FP16_OVERFLOW)
            backend.forward_mtp(TreeBatch(Tree.root(text[-1]), len(text) - 1, 1.0), cache)
        logits = backend.forward(Batch.causal(text[-1:], len(cache.tokens)), cache).all_logits[0]
        assert logits.tobytes() == last_logits(backend, text).tobytes()


@pytest.mark.parametrize("seed", range(20))
def test_a_trees_parents_are_read_from_its_mask_and_any_other_mask_is_refused(seed):
    generator = np.random.default_rng(seed)
    tree = random_tree(generator, int(generator.integers(3, 100)))
    masks = tree.ancestors()
    assert parents_of(masks) == tree.parents
    node = int(generator.integers(1, len(tree) - 1))
    wrong_masks = [masks[node] ^ 1 << node, masks[node] | 2 << node]  # without itself, and with a later token
    wrong_masks += [masks[node] ^ 1] * (tree.depths[node] > 1)  # with its parent, but without the root
    for wrong in wrong_masks:
        with pytest.raises(ValueError, match="describes a tree"):
            parents_of([*masks[:node], wrong])
