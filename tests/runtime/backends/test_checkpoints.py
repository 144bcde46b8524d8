"""A hybrid model's checkpoints: in one cache, in a pool, and on disk."""

import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripted import HybridCache
from treespec.backends.cache_pool import CachePool
from treespec.backends.checkpoint_plan import CheckpointPlan
from treespec.backends.checkpoints import MAX_CHECKPOINTS
from treespec.backends.prefix_store import PrefixStore, open_cache_folder
from treespec.core.boundaries import NO_BOUNDARIES, Boundaries
from treespec.core.tree import shared_length

STATE = 100  # what a `HybridCache`'s state takes, in tokens
CHUNK = 128


def new_pool(tokens=10**9, folder=None):
    pool = CachePool(lambda: HybridCache(10**6))
    pool.limit = tokens * HybridCache.token_bytes
    pool.store = folder and PrefixStore(open_cache_folder(folder), b"test")
    return pool


def extend(cache, tokens):
    cache.add_pending(list(tokens), list(range(len(cache.tokens), len(cache.tokens) + len(tokens))))
    cache.commit(range(len(tokens)))


def prefill(pool, prompt, boundaries=NO_BOUNDARIES):
    """Return the cache, and where each pass began."""
    branch, cache, starts = pool.find_branch(prompt), pool.acquire(prompt, recomputed=1), []
    assert cache.tokens == prompt[: len(cache.tokens)]
    plan = CheckpointPlan(cache, len(prompt), boundaries, branch, CHUNK)
    while (start := len(cache.tokens)) < len(prompt):
        extend(cache, prompt[start : start + plan.limit_chunk(CHUNK)])
        plan.save_if_due()
        pool.update()
        starts.append(start)
    return cache, starts


def converse(pool, prompt, boundaries=NO_BOUNDARIES, reply=(7,) * 50):
    """Run one request, and return how many of its prompt's tokens were cached."""
    cache, starts = prefill(pool, prompt, boundaries)
    extend(cache, reply)
    pool.release(cache)
    return starts[0]


def chat(pool, text, turns, system=200):
    """Add turns of 100 tokens, whose replies are not kept. Return the cached tokens of each."""
    cached = []
    for _ in range(turns):
        text += [text[-1] + 1] * 100
        cached.append(converse(pool, [*text, 1, 2, 3], Boundaries((len(text),), system)))
    return cached


def lengths(cache):
    return sorted(cache.checkpoints.states)


@pytest.mark.parametrize(("length", "kept"), [(0, 0), (9, 0), (10, 10), (19, 10), (29, 20), (30, 30), (99, 30)])
def test_a_cut_or_a_copy_goes_to_the_last_checkpoint_before_it(length, kept):
    source, copy = HybridCache(99), HybridCache(99)
    for start in (0, 10, 20):
        source.save_checkpoint() if start else extend(copy, [5, 5])
        extend(source, range(start, start + 10))
    copy.copy_prefix(source, length)
    assert all(state is source.checkpoints.states[at] for at, state in copy.checkpoints.states.items())
    assert source.truncate(length) == kept
    for cache in (source, copy):
        assert cache.tokens == [*range(kept)] and lengths(cache) == [at for at in (10, 20) if at <= kept]
        cache.check()


def test_a_state_that_could_not_be_written_is_never_used(monkeypatch):
    converse(pool := new_pool(), prompt := [*range(100)])
    (cache,) = pool.caches
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "write_state", lambda state: (_ for _ in ()).throw(KeyboardInterrupt))
        pool.acquire(prompt, recomputed=1)
    assert converse(pool, prompt) == 0


def test_checkpoints_thin_out_with_age():
    pool = new_pool()
    assert chat(pool, [10] * 200, 60) == [0, *range(300, 6200, 100)]
    (cache,) = pool.caches
    saved = lengths(cache)
    assert len(saved) == MAX_CHECKPOINTS and saved[0] == 200 and saved[-2:] == [6100, 6200]
    # An edit computes at most a few times what follows it.
    assert all(6200 - before <= 4 * (6300 - after) for before, after in pairwise(saved))


@pytest.mark.parametrize(("limit", "kept"), [(0, [1200]), (1350 + 3 * STATE, [200, 1200])])
def test_the_checkpoint_for_the_next_turn_goes_last(limit, kept):
    pool = new_pool(limit)
    assert chat(pool, [10] * 200, 10) == [0, *range(300, 1200, 100)]
    assert lengths(*pool.caches) == kept and (not limit or pool.nbytes <= pool.limit)


def test_spare_checkpoints_go_before_a_conversation_does():
    pool, texts = new_pool(4 * (900 + 3 * STATE)), [[10] * 200 + [1000 * index] for index in range(1, 5)]
    for turn in range(6):
        for index, text in enumerate(texts):
            assert chat(pool, text, 1) == [len(text) - 100 if turn else 200 * bool(index)]
            assert pool.nbytes <= pool.limit
    assert all(len(lengths(cache)) <= 3 for cache in pool.caches)


def test_a_shared_checkpoint_counts_once_and_an_idle_cache_has_no_log():
    pool = new_pool()
    for first in (1000, 2000, 3000):
        chat(pool, [10] * 200 + [first], 1)
    assert pool.nbytes == (3 * 354 + (3 + 3 + 1) * STATE) * HybridCache.token_bytes


def test_the_longest_match_loses_to_one_that_can_be_restored():
    pool = new_pool()
    converse(pool, [1] * 300, Boundaries((290,)))
    converse(pool, [1] * 100 + [2] * 50, Boundaries((140,), 90))
    assert converse(pool, [1] * 200 + [3] * 50) == 90


def test_a_prefix_of_another_cache_is_kept_if_that_cannot_go_back_to_it():
    converse(pool := new_pool(), [1] * 300, Boundaries((290,)))
    converse(pool, [1] * 100, reply=())
    assert [len(cache.tokens) for cache in pool.caches] == [350, 100]
    assert converse(pool, [1] * 100 + [2]) == 100


def test_raw_prompts_share_a_prefix_once_they_have_been_seen_to_branch():
    pool = new_pool()
    assert [converse(pool, [1] * 100 + [token] * 40) for token in (2, 3, 4, 4)] == [0, 0, 100, 124]


@pytest.mark.parametrize(
    ("length", "boundaries", "starts"),
    [
        (14, Boundaries((9, 12), 2), [0]),
        (100, Boundaries((92, 95), 80), [0, 80]),
        (100, Boundaries((92, 95), 50, (60,)), [0, 50, 92]),
        (400, Boundaries((392,), 2, (300, 200, 100)), [0, 128, 200, 328, 392]),
        (1500, NO_BOUNDARIES, [*range(0, 1500, CHUNK), 1484]),
    ],
)
def test_a_prefill_is_cut_only_where_a_checkpoint_saves_enough(length, boundaries, starts):
    assert prefill(new_pool(), [1] * length, boundaries)[1] == starts


def test_another_question_about_a_long_text_starts_near_its_end():
    converse(pool := new_pool(), [1] * 3000 + [2] * 40)
    assert converse(pool, [1] * 3000 + [3] * 40) >= 3000 - 2 * CHUNK


def test_logs_are_freed_before_a_sequence_loses_its_place():
    pool = new_pool(2 * (300 + 2 * STATE))
    caches = [prefill(pool, [token] * 200)[0] for token in (1, 2)]
    caches[0].log_bytes = 500 * HybridCache.token_bytes
    assert pool.is_overfull()
    pool.update()
    assert not pool.is_overfull()


def test_a_checkpoint_outlives_its_process_with_only_the_blocks_before_it(tmp_path):
    chat(new_pool(folder=tmp_path), text := [10] * 200, 2)
    assert len([*tmp_path.rglob("*.kv")]) == 400 // 32 + 3
    assert chat(new_pool(folder=tmp_path), text, 1) == [400]
    pool = new_pool(folder=tmp_path)
    assert converse(pool, [10] * 200 + [5] * 50) == 200
    assert converse(pool, text[:399]) == 300
    assert converse(new_pool(folder=tmp_path), [10] * 199 + [6]) == 0


@pytest.mark.parametrize("is_missing", [True, False])
def test_nothing_is_restored_past_a_damaged_file(tmp_path, is_missing):
    chat(new_pool(folder=tmp_path), text := [10] * 200, 2)
    contents, restored = {path: path.read_bytes() for path in tmp_path.rglob("*.kv")}, []
    for damaged in contents:
        for path, content in contents.items():
            path.write_bytes(content)
        damaged.unlink() if is_missing else damaged.write_bytes(contents[damaged][:-1] + b"?")
        extend((pool := new_pool(folder=tmp_path)).acquire([10]), [10] * 40)
        pool.release(*pool.caches)
        (cache := pool.acquire([*text, 1], recomputed=1)).check()
        restored.append(len(cache.tokens))
    # The first block is in memory. Damage to the five after it, to three more, or to the last three or the last state.
    assert sorted(restored) == [40] * 5 + [200] * 3 + [300] * 4 + [400] * 3


TEXTS = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(lambda runs: [t for t in runs for _ in range(45)])


@given(
    limit=st.integers(0, 3000),
    has_store=st.booleans(),
    actions=st.lists(st.tuples(TEXTS, TEXTS) | st.integers(0, 5), max_size=20),
)
def test_any_prompt_gets_the_true_state_of_the_longest_restorable_prefix(tmp_path_factory, limit, has_store, actions):
    pool, lent, generator = (
        new_pool(limit, tmp_path_factory.mktemp("store") if has_store else None),
        [],
        random.Random(limit),
    )
    for action in actions:
        if isinstance(action, int) and lent:
            pool.release(lent.pop(action % len(lent))[0])
        elif not isinstance(action, int) and pool.has_room_for(len(prompt := action[0])):
            saved = [(each.tokens, at) for each in pool.caches for at in (len(each.tokens), *lengths(each))]
            longest = max((at for tokens, at in saved if at <= shared_length(tokens, prompt[:-1])), default=0)
            system, reply = sorted(generator.randrange(len(prompt)) for _ in range(2))
            cache, starts = prefill(pool, prompt, Boundaries((reply,), system))
            assert starts[0] >= longest if has_store else starts[0] == longest
            extend(cache, action[1])
            lent.append((cache, prompt + action[1], reply if reply >= starts[0] else 0))
            pool.update()
        while pool.is_overfull():
            pool.release(lent.pop()[0])
        for cache in pool.caches:
            cache.check()
        assert all(cache.tokens == text and cache.restorable(reply) > reply - 16 for cache, text, reply in lent)
        assert pool.nbytes <= pool.limit or len(pool.caches) == 1
