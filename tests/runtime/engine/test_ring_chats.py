"""Conversations that outgrow a ring still reuse their prefixes, and get the replies of a cold start."""

from unittest.mock import patch

import pytest

import treespec
from assistant_checkpoints import make_assistant
from byte_text import EOS
from checkpoints import quick_export, random_ids
from eagle_checkpoints import make_deep_target, make_eagle3
from gemma4_checkpoints import make_gemma4
from internals import last_cache_of, loaded_of, run_at_once
from ring_models import CONTEXT, RING

SYSTEM = "You keep the lighthouse of Skarn, and answer the sailors in few words. " * 7
# Each reply is long enough to push its prompt out of the ring. Log-probabilities would show one wrong bit.
LONG = {"max_tokens": RING, "logit_bias": {EOS: -100}, "logprobs": 1, "budget": 6, "system": SYSTEM}
SHORT = LONG | {"max_tokens": 6}
HEADER = len("\n[assistant]") + 1


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def prefilled(reply):
    return reply.prompt_tokens - reply.cached_tokens


@pytest.fixture
def load(ring_bundle):
    return lambda family="gemma3_text", **settings: treespec.load(
        ring_bundle(family).folder, context=CONTEXT, threads=1, **settings
    )


def assert_as_without_rings(load, requests, replies, family="gemma3_text"):
    with patch("treespec.backends.cpu.native.find_ring", return_value=None), load(family) as model:
        for (prompt, options), reply in zip(requests, replies, strict=True):
            assert reply.logprobs == model.generate(prompt, **options | {"tree": "off"}).logprobs


@pytest.mark.parametrize("family", ["gemma3_text", "mistral", pytest.param("gemma4", marks=pytest.mark.large)])
def test_a_retry_a_rewritten_reply_and_another_conversation_start_from_checkpoints(load, family):
    first, rewritten = turns("Where is the harbour?"), turns("Where is the harbour?", "North.", "Why?")
    requests = [(first, LONG), (first, LONG), (rewritten, LONG), (turns("Who are you?"), SHORT)]
    with load(family) as model:
        cold, retry, next_turn, other = replies = [model.generate(prompt, **options) for prompt, options in requests]
    assert prefilled(retry) <= HEADER and next_turn.cached_tokens >= cold.prompt_tokens - HEADER
    assert other.cached_tokens > len(SYSTEM)
    assert_as_without_rings(load, requests, replies, family)


def test_one_chat_stays_fast_without_any_cache_memory_and_keeps_one_checkpoint(load):
    with load(cache_ram=0) as model:
        first = model.generate(turns("Where?"), **LONG)
        second = model.generate(turns("Where?", "North, until you see the lamp.", "Why?"), **LONG)
        assert second.cached_tokens >= first.prompt_tokens - HEADER
        (length,) = last_cache_of(model).checkpoints.states
        assert length >= second.prompt_tokens - HEADER


def test_another_question_about_a_long_text_reuses_most_of_it(load):
    requests = [
        (turns(f"{SYSTEM * 2}{question}"), LONG | {"system": None}) for question in ("Where is it?" * 5, "Why?")
    ]
    with load() as model:
        replies = [model.generate(prompt, **options) for prompt, options in requests]
    assert prefilled(replies[1]) <= 128
    assert_as_without_rings(load, requests[1:], replies[1:])


@pytest.mark.parametrize("tree", ["auto", "goose"])
def test_short_texts_take_the_passes_and_the_prefixes_of_a_model_without_rings(load, tree):
    def trace():
        with load() as model:
            backend, sizes = loaded_of(model).backend, []
            forward, options = backend.forward, SHORT | {"system": SYSTEM[:200], "tree": tree, "budget": 2}
            backend.forward = lambda batch, cache: sizes.append(batch.size) or forward(batch, cache)
            prompts = [turns("Where is it?"), turns("Where is he?"), turns("Where is it?", "North.", "Why?")] * 2
            cached = [model.generate(prompt, **options).cached_tokens for prompt in prompts]
            assert not any(cache.checkpoints.states for cache in loaded_of(model).decoder.caches.caches)
            return cached, [size for size in sizes if size > 3]

    found = trace()
    with patch("treespec.backends.cpu.native.find_ring", return_value=None):
        assert found == trace()


def test_a_long_prompt_is_prefilled_in_whole_chunks(load):
    with load() as model:
        backend, sizes = loaded_of(model).backend, []
        forward = backend.forward
        backend.forward = lambda batch, cache: sizes.append(batch.size) or forward(batch, cache)
        reply = model.generate(turns(SYSTEM), **SHORT | {"max_tokens": 1, "tree": "off"})
        assert sizes == [128] * (reply.prompt_tokens // 128) + [reply.prompt_tokens % 128]
        assert last_cache_of(model).checkpoints.states


def test_a_forest_shares_its_system_text(load):
    options = LONG | {"temperature": 1}
    requests = [(turns(f"{seed}: which way?"), options | {"seed": seed}) for seed in range(3)]
    with load() as model:
        backend, sizes = loaded_of(model).backend, []
        forward_many = backend.forward_many
        backend.forward_many = lambda batches: sizes.append(len(batches)) or forward_many(batches)
        replies = run_at_once(model, requests)
    assert max(sizes) == len(requests) and all(reply.cached_tokens > len(SYSTEM) for reply in replies[1:])
    assert_as_without_rings(load, requests, replies)


def test_a_preempted_request_goes_on_from_its_cache(load):
    options = SHORT | {"raw": True, "system": None, "max_tokens": 100}
    requests = [(random_ids(600, seed), options) for seed in range(2)]
    with load(parallel=1) as model:
        pool, found = loaded_of(model).decoder.caches, []
        acquire = pool.acquire
        pool.acquire = lambda prompt, **named: (
            found.append((prompt[:], len((cache := acquire(prompt, **named)).tokens))) or cache
        )
        stream = model.stream(requests[0][0], **options)
        next(stream)
        second = model.generate(requests[1][0], **options)
        first = list(stream)[-1].reply
    text, cached = found[2]
    assert cached == len(text) - 1 >= 600
    assert_as_without_rings(load, requests, [first, second])


def test_the_pool_counts_rings_when_no_layer_keeps_every_token(load):
    with load("mistral") as model:
        pool = loaded_of(model).decoder.caches
        pool.limit = 2.5 * RING * pool.new_cache().ring.token_bytes
        for seed in range(4):
            model.generate(random_ids(500, seed), raw=True, max_tokens=1)
        assert len(pool.caches) == 2 and 0.75 * pool.limit < pool.nbytes <= pool.limit
        pool.acquire(random_ids(1500, 4))
        assert pool.has_room_for(1500)
        pool.acquire(random_ids(1500, 5))
        assert not pool.has_room_for(200)


def test_conversations_go_on_from_disk(load, tmp_path):
    with load(cache_dir=tmp_path) as model:
        first = model.generate(turns(SYSTEM), **LONG)
    requests, replies = [(turns(SYSTEM, "North.", "Why?"), SHORT), (turns("Who?"), SHORT)], []
    for prompt, options in requests:
        with load(cache_dir=tmp_path) as model:
            replies.append(model.generate(prompt, **options))
    assert replies[0].cached_tokens == first.prompt_tokens // 32 * 32 and replies[1].cached_tokens > len(SYSTEM) - 32
    assert_as_without_rings(load, requests, replies)


def test_a_draft_model_with_rings_drafts_well_past_them_and_reads_only_what_is_new(load, ring_bundle, caplog):
    options = LONG | {"tree": "chain", "budget": 4}
    requests = [(turns("Where?"), options), (turns("Where?", "North.", "Why?"), options | {"max_tokens": 20})]
    with load(drafter=ring_bundle("gemma3_text").folder) as model:
        first = model.generate(requests[0][0], **options)
        draft, starts = loaded_of(model).decoder.neural.backend, []
        forward = draft.forward
        draft.forward = lambda batch, cache: starts.append(len(cache.tokens)) or forward(batch, cache)
        second = model.generate(requests[1][0], **requests[1][1])
    assert starts[0] == first.prompt_tokens - 16 and "failed" not in caplog.text
    assert len(first.accepted) < RING / 3 and max(second.accepted) > 3  # it is its own drafter, so it is mostly right
    assert_as_without_rings(load, requests, [first, second])


@pytest.mark.parametrize("family", ["eagle3", "assistant"])
def test_a_drafters_last_hidden_state_costs_no_reuse_and_no_checkpoint(tmp_path, family):
    make_target, make_drafter = {"eagle3": (make_deep_target, make_eagle3), "assistant": (make_gemma4, make_assistant)}[
        family
    ]
    target = make_target(tmp_path / "model")
    folder = quick_export(target, "int8", drafter=make_drafter(tmp_path / "drafter", target)).folder
    settings, text = {"context": 1024, "threads": 1, "cache_dir": tmp_path / "prefixes"}, random_ids(100)
    options = SHORT | {"raw": True, "system": None, "tree": "ddtree"}
    prompts = [text, text, [*text[:37], 256, 1], [*text[:70], 256, 2]]
    with treespec.load(folder, **settings) as model:
        replies = [model.generate(prompt, **options) for prompt in prompts[:-1]]
        assert last_cache_of(model).state_bytes and not last_cache_of(model).checkpoints.states
    with treespec.load(folder, **settings) as model:
        replies.append(model.generate(prompts[-1], **options))
        assert [reply.cached_tokens for reply in replies] == [0, 99, 37, 64]
        for prompt, reply in zip(prompts, replies, strict=True):
            model.reset()
            assert reply.logprobs == model.generate(prompt, **options | {"tree": "off"}).logprobs


@pytest.mark.large
def test_checkpoints_and_the_disk_serve_the_rings_of_the_simulated_gpu(simulate, tmp_path):
    simulate()
    target = make_gemma4(tmp_path / "model", "wide_heads", head_dim=64, global_head_dim=64)
    folder = quick_export(target, "int8", backends=["cuda-native"]).folder
    settings = {"backend": "cuda-native", "context": 512, "cache_dir": tmp_path / "prefixes"}
    options, long, other = (
        SHORT | {"system": SYSTEM[:60], "max_tokens": 2, "tree": "off"},
        turns(SYSTEM[:400]),
        turns("Who?"),
    )
    with treespec.load(folder, **settings) as model:
        cold, from_checkpoint = (model.generate(prompt, **options) for prompt in (long, other))
        assert len(SYSTEM[:60]) < from_checkpoint.cached_tokens < loaded_of(model).decoder.caches.caches[0].ring_start
    with treespec.load(folder, **settings) as model:
        stored = model.generate(long, **options)
        model.reset()
        assert from_checkpoint.logprobs == model.generate(other, **options).logprobs
    assert stored.cached_tokens > RING and stored.logprobs == cold.logprobs
