"""Several requests at once: they share passes, caches and memory, and none changes another's reply."""

import asyncio
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from torch.nn.functional import pad

import treespec
from checkpoints import edit_json, edit_tensors
from internals import engine_of, loaded_of, run_at_once
from scripted import ScriptedCache, babble, peak, scripted_model
from servers import wait_until
from treespec.decoding.speculative.decoder import SpeculativeDecoder
from treespec.errors import BackendError
from treespec.utils.progress import PREFILLING
from treespec_export.pipeline import export

PLAIN = {"raw": True, "tree": "off"}


@pytest.fixture(scope="module")
def quantized_story(data, tmp_path_factory):
    @cache
    def bundle(name):
        drafter = {"none": None, "itself": data / "storyteller"}.get(name, data / "drafters" / name)
        settings = {"drafter": drafter, "precision": "int8", "backends": ["cpu"], "warm_prompts": 4}
        return export(data / "storyteller", tmp_path_factory.mktemp(name) / "bundle", **settings)[0].folder

    return bundle


def count_shared_passes(model):
    backend, counts = loaded_of(model).backend, []
    forward_many = backend.forward_many
    backend.forward_many = lambda batches: counts.append(len(batches)) or forward_many(batches)
    return counts


@pytest.mark.parametrize("drafter", ["none", "domino", "itself"])
def test_each_reply_has_the_ids_that_it_gets_alone_whoever_joins_or_leaves(
    quantized_story, stories, drafter, monkeypatch
):
    monkeypatch.setattr("treespec.backends.cpu.kv_cache._FIRST_SLOTS", 32)  # so that caches grow, as on Windows
    rules = ["auto", "auto", "off", "goose", "chain", "bastion", *["dartree"] * (drafter != "none")]
    formats = [{}, {}, {"regex": "[A-Z][a-z ]+ and then [a-z ]+"}, {"schema": {"type": "array"}}, {"logprobs": 2}]

    def request(seed):
        choose = random.Random(seed).choice
        options = {"seed": seed, "temperature": choose([0, 0.8, 1.5]), "max_tokens": choose([0, 1, 9, 40])}
        options |= {"tree": choose(rules), "budget": choose([None, None, 5, 100]), **choose(formats)}
        return choose(stories)["prompt"] * choose([1, 1, 9]), options

    def read(seed):
        prompt, options = request(seed)
        events = []
        for event in (stream := model.stream(prompt, **options)):
            events.append(event)
            if seed % 5 == 0:
                stream.cancel()
        return events[-1].reply

    with treespec.load(quantized_story(drafter), threads=1, parallel=6) as model, ThreadPoolExecutor(8) as pool:
        counts = count_shared_passes(model)
        replies = list(pool.map(read, range(40)))
        assert 3 < max(counts) <= 6
        for seed, reply in enumerate(replies):
            model.reset()
            prompt, options = request(seed)
            alone = model.generate(prompt, **options | {"tree": "off", "budget": None})
            length = len(reply.token_ids) if reply.finish_reason == "cancelled" else None
            assert (reply.token_ids, reply.logprobs) == (alone.token_ids[:length], alone.logprobs[:length])


def test_diffusion_replies_share_passes_too(data, tmp_path):
    def widen_experts(tensors):  # with zeros, to a width that treespec's kernels take
        for name, tensor in tensors.items():
            if "experts" in name:
                tensors[name] = pad(tensor, (0, 48) if "down_proj" in name else (0, 0, 0, 48))

    checkpoint = shutil.copytree(data / "sorters/large", tmp_path / "model")
    edit_tensors(checkpoint, widen_experts)
    edit_json(checkpoint / "config.json", moe_intermediate_size=64)
    settings = {"drafter": data / "sorters/small", "precision": "int8", "backends": ["cpu"]}
    options = [{"block_length": 8, "max_tokens": 16, "refine": refine} for refine in ("off", "local", "off", "global")]
    requests = [(f"hgfe{letter}dcbaxyz", each) for letter, each in zip("ijkl", options, strict=True)]
    with treespec.load(export(checkpoint, tmp_path / "bundle", **settings)[0].folder) as model:
        counts = count_shared_passes(model)
        together = [reply.token_ids for reply in run_at_once(model, requests)]
        assert counts and together == [model.generate(prompt, **each).token_ids for prompt, each in requests]
        assert model.prefill("zyxwvutsrq" * 3, block_length=8).token_ids == []
        assert model.generate("zyxwvutsrq" * 3, block_length=8, max_tokens=8).cached_tokens >= 24


def test_replies_that_start_together_share_every_pass():
    model = scripted_model(babble(200))
    replies = run_at_once(model, [(letter, {**PLAIN, "max_tokens": 20}) for letter in "abcd"])
    assert loaded_of(model).backend.shared_passes == [[1, 1, 1, 1]] * 20
    assert [reply.estimated_speedup for reply in replies] == [None] * 4


@pytest.mark.parametrize("way", ["threads", "tasks"])
def test_streams_that_are_read_at_once_share_passes(way):
    model = scripted_model(babble(200))
    streams = [model.stream(letter, max_tokens=100, **PLAIN) for letter in "abcd"]
    # Readers that keep in step make the count independent of how the system schedules them.
    threads, tasks = threading.Barrier(4), asyncio.Barrier(4)

    async def read(stream):
        async for _ in stream:
            await tasks.wait()

    async def read_all():
        await asyncio.gather(*map(read, streams))

    if way == "tasks":
        asyncio.run(read_all())
    else:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda stream: [threads.wait(30) for _ in stream], streams))
    assert loaded_of(model).backend.shared_passes.count([1, 1, 1, 1]) >= 95


@pytest.mark.parametrize("max_sequences", [1, 8])
def test_a_long_prefill_and_a_long_reply_hold_no_short_request_up(max_sequences):
    model, order = scripted_model(babble(200), max_sequences=max_sequences), []
    requests = [("a", 80), ("b" * 400, 1), ("c" * 5, 2)]
    requests = [(prompt, {**PLAIN, "max_tokens": count}) for prompt, count in requests]
    run_at_once(model, requests, lambda index, event: order.append(index))
    assert order[:6].count(2) == 2 and order.index(1) > 20
    assert loaded_of(model).backend.computed == 80 + 400 + 6
    assert bool(loaded_of(model).backend.shared_passes) == (max_sequences > 1)


def test_a_backend_that_switches_slowly_gives_longer_turns():
    model, order = scripted_model(babble(200), max_sequences=1), []
    loaded_of(model).backend.min_turn_s = 1000
    run_at_once(model, [(letter, {**PLAIN, "max_tokens": 5}) for letter in "ab"], lambda index, _: order.append(index))
    assert order in ([0] * 5 + [1] * 5, [1] * 5 + [0] * 5)


@pytest.mark.parametrize("later", [1, 2])
def test_a_backend_may_find_that_it_has_room_for_fewer_sequences(later):
    model, running = scripted_model(babble(200)), []
    requests = [(letter, {**PLAIN, "max_tokens": 60}) for letter in "abcd"]

    def shrink(index, event):
        running.append(engine_of(model).scheduler.running)
        loaded_of(model).backend.max_sequences = later

    together = [reply.token_ids for reply in run_at_once(model, requests, shrink)]
    assert (running[0], max(running[40:])) == (4, 4 if later == 1 else 2)
    assert together == [model.generate(prompt, **options).token_ids for prompt, options in requests]


@pytest.mark.parametrize("fails", ["the forward pass", "the sampler", "the drafter"])
def test_a_request_that_fails_leaves_the_others_running(fails):
    def script(text):
        if text[0] == failing and len(text) > 5 and fails == "the forward pass":
            raise BackendError("It broke.")
        return babble(200)(text)

    def break_later(name):
        def new_sequence(spec):
            sequence = SpeculativeDecoder.new_sequence(decoder, spec)
            if spec.prompt[0] == failing:
                owner = spec.sampler if name == "choose" else sequence
                works, calls = getattr(owner, name), iter(range(3))
                setattr(owner, name, lambda *given: [next(calls), works(*given)][1])
            return sequence

        decoder.new_sequence = new_sequence

    model, options = scripted_model(script), {"raw": True, "max_tokens": 20}
    decoder, (failing,) = loaded_of(model).decoder, model.tokenize("b", raw=True)
    if fails != "the forward pass":
        break_later("choose" if fails == "the sampler" else "draft")
    first, error, last = run_at_once(model, [(letter, options) for letter in "abc"])
    assert isinstance(error, BackendError | StopIteration)
    assert [first.token_ids, last.token_ids] == [model.generate(letter, **options).token_ids for letter in "ac"]


@pytest.mark.parametrize("max_sequences", [1, 8])
def test_ten_requests_with_one_system_text_prefill_it_once(max_sequences):
    model = scripted_model(babble(200), max_sequences=max_sequences)
    requests = [("s" * 300 + letter * 10, {**PLAIN, "max_tokens": 3}) for letter in "abcdefghij"]
    assert [reply.cached_tokens for reply in run_at_once(model, requests)] == [0] + [300] * 9
    assert loaded_of(model).backend.computed == 300 + 10 * (10 + 2)


def test_interleaved_chats_keep_all_of_their_prefixes(storyteller, stories):
    chats = [storyteller.chat(system="Tell stories.", max_tokens=8) for _ in range(4)]
    lengths = [chat.send(story["prompt"]).prompt_tokens for chat, story in zip(chats, stories, strict=False)]
    storyteller.generate("Give this a title.", max_tokens=3)
    assert all(chat.send("Go on.").cached_tokens >= length for chat, length in zip(chats, lengths, strict=True))


def test_requests_that_outgrow_the_memory_wait_for_each_other_and_stay_right():
    def script(text):
        held.append(sum(len(cache.tokens) for cache in pool.caches))
        return peak(sum(text[-3:]) % 200)

    model, held = scripted_model(script, context=1024), []
    pool = loaded_of(model).decoder.caches
    pool.limit = 1000 * ScriptedCache.token_bytes
    requests = [(letter * 50, {**PLAIN, "max_tokens": 400}) for letter in "abcde"]
    together = [reply.token_ids for reply in run_at_once(model, requests)]
    backend = loaded_of(model).backend
    assert 800 < max(held) <= 1000 and max(map(len, backend.shared_passes)) > 2
    assert 5 * 449 < backend.computed < 2 * 5 * 449  # some were preempted, but not again and again
    assert together == [model.generate(prompt, **options).token_ids for prompt, options in requests]


def model_with_room_for(tokens):
    model = scripted_model(lambda text: peak(sum(text[-3:]) % 200), context=1024)
    loaded_of(model).decoder.caches.limit = tokens * ScriptedCache.token_bytes
    return model


def test_streams_that_do_not_fit_together_are_not_prefilled_again_for_their_readers_delays(monkeypatch):
    monkeypatch.setattr("treespec.engine.admission.MIN_PATIENCE_S", 1000)
    monkeypatch.setattr("treespec.engine.admission.MAX_PATIENCE_S", 1000)
    model = model_with_room_for(500)
    with ThreadPoolExecutor() as pool:
        streams = [model.stream(letter * 300, max_tokens=20, **PLAIN) for letter in "ab"]
        list(pool.map(lambda stream: [time.sleep(0.005) for _ in stream], streams))
    assert loaded_of(model).backend.computed == 2 * (300 + 19)


def test_a_stream_that_is_left_open_gives_its_memory_up_in_the_end(monkeypatch):
    monkeypatch.setattr("treespec.engine.admission.MIN_PATIENCE_S", 0.05)
    model, options = model_with_room_for(500), {"max_tokens": 9, **PLAIN}
    first = next(left := model.stream("a" * 300, **options))
    assert len(model.generate("b" * 300, **options).token_ids) == 9
    reply = [first, *left][-1].reply
    assert (reply.token_ids, reply.cached_tokens) == (model.generate("a" * 300, **options).token_ids, 0)


def test_a_prefill_that_is_preempted_does_not_count_its_own_tokens_as_cached():
    model, is_preempted = model_with_room_for(9999), threading.Event()
    backend, scheduler = loaded_of(model).backend, engine_of(model).scheduler
    forward = backend.forward

    def preempt_once(batch, cache):
        if len(cache.tokens) > 50 and not is_preempted.is_set():
            scheduler.preempt_all(is_preempted.set)
        return forward(batch, cache)

    backend.forward = preempt_once
    assert model.generate("a" * 300, max_tokens=1, **PLAIN).cached_tokens == 0
    assert is_preempted.is_set() and backend.computed == 300


def test_an_interrupt_that_keeps_a_cache_from_being_given_back_blocks_nobody():
    def interrupt(cache):
        del pool.release
        raise KeyboardInterrupt

    model = model_with_room_for(0)
    pool = loaded_of(model).decoder.caches
    pool.release = interrupt
    with pytest.raises(KeyboardInterrupt):
        list(model.stream("a", max_tokens=3, **PLAIN))
    assert len(run_at_once(model, [("b", {"max_tokens": 3, **PLAIN})])[0].token_ids) == 3
    assert len(pool.caches) == 1


@pytest.mark.parametrize("shared", [20, 40])
def test_a_short_prompt_does_not_wait_for_one_like_it_that_is_getting_no_turn(shared):
    model, computed = model_with_room_for(9999), {}
    prompts = ["a" * 800, "s" * shared + "b" * 900, "s" * shared + "c"]
    requests = [(prompt, {"max_tokens": 1, **PLAIN}) for prompt in prompts]
    run_at_once(model, requests, lambda index, _: computed.setdefault(index, loaded_of(model).backend.computed))
    assert computed[2] < 100


def test_closing_finishes_a_reply_that_is_waiting_for_memory():
    model, closers = model_with_room_for(800), []
    scheduler = engine_of(model).scheduler

    def close_once_preempted(index, outcome):
        if index == 0 and scheduler.running == 1 and not closers:
            closers.append(threading.Thread(target=model.close))
            closers[0].start()
            wait_until(scheduler._commands.qsize)

    replies = run_at_once(model, [(letter, {"max_tokens": 500, **PLAIN}) for letter in "ab"], close_once_preempted)
    closers[0].join()
    assert [len(reply.token_ids) for reply in replies] == [500, 500]


@pytest.mark.parametrize("refine", ["off", "local"])
def test_diffusion_requests_wait_for_memory_too(sorter_bundle, refine):
    with treespec.load(sorter_bundle, cache_ram=0) as model:
        running, options = [], {"block_length": 8, "max_tokens": 16, "refine": refine}
        requests = [(f"hgfe{letter}dcbaxyz", options) for letter in "ijkl"]
        run_at_once(model, requests, lambda *_: running.append(engine_of(model).scheduler.running))
    assert max(running) == 1


def test_cache_ram_limits_the_caches_of_a_model_and_of_its_draft_model(drafted_story):
    with treespec.load(drafted_story("itself").folder, cache_ram=2) as model:
        for number in range(30):
            model.generate(f"{number} foxes " * 20, max_tokens=3, budget=2)
        pools = loaded_of(model).decoder.pools
        assert all(len(pool.caches) > 1 for pool in pools)
        assert 1 << 20 < sum(pool.nbytes for pool in pools) <= 2 << 20


@pytest.mark.parametrize("setting", [{"parallel": 0}, {"parallel": 33}, {"cache_ram": -1}, {"cache_ram": "2GB"}])
def test_bad_settings_are_refused(story_bundle, setting):
    with pytest.raises(treespec.TreespecError, match=r"parallel must|cache-ram must"):
        treespec.load(story_bundle, **setting)


def test_a_prefill_writes_nothing_reports_its_progress_and_serves_later_requests(story_bundle):
    reports, system = [], "Tell a story about a fox. " * 30
    with treespec.load(story_bundle, progress=lambda *report: reports.append(report)) as model:
        reply = model.prefill([{"role": "system", "content": system}], max_tokens=9)
        later = model.generate("Hi", system=system, max_tokens=2)
    assert (reply.token_ids, reply.text, reply.finish_reason, reply.accepted) == ([], "", "length", [])
    total = reply.prompt_tokens
    assert [report[1:] for report in reports if report[0] == PREFILLING] == [
        (done, total) for done in [*range(128, total, 128), total]
    ]
    assert later.cached_tokens > total - 8


def test_closing_finishes_all_running_replies():
    may_run = threading.Event()
    model = scripted_model(lambda text: (len(text) < 5 or may_run.wait(30)) and peak(64))
    scheduler, all_sent = engine_of(model).scheduler, threading.Event()
    scheduler._send(all_sent.wait)
    with ThreadPoolExecutor() as pool:
        wait_until(scheduler._commands.empty)
        replies = [pool.submit(model.generate, letter, max_tokens=9, **PLAIN) for letter in "ab"]
        wait_until(lambda: scheduler._commands.qsize() == 2)
        all_sent.set()
        wait_until(lambda: scheduler.running == 2)
        pool.submit(model.close)
        wait_until(lambda: scheduler._commands.qsize() == 1)
        may_run.set()
        assert [reply.result(30).text for reply in replies] == ["a" * 9] * 2
