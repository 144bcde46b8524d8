"""What an app relies on: threads, asyncio, interrupts, several models, memory, and any folder or console."""

import asyncio
import gc
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import treespec
from checkpoints import make_checkpoint, quick_export
from commands import run_export, run_treespec, succeeded
from internals import last_cache_of, loaded_of
from scripted import babble, peak, scripted_model


@pytest.mark.parametrize("passes", [0, 1, 4, 6], ids=["first chunk", "second chunk", "first rounds", "later round"])
@pytest.mark.parametrize("way", ["interrupt", "cancel", "close"])
def test_a_turn_that_is_stopped_anywhere_leaves_the_chat_right(way, passes):
    model = scripted_model(babble(90))
    chat, backend = model.chat(max_tokens=30, budget=3), loaded_of(model).backend
    chat.send("Hi")
    before, run, count = list(chat.messages), backend.forward, 0
    stream = chat.stream("x" * 40)
    stopper = threading.Thread(target=getattr(stream, way, None))

    def stopping_run(rows, cache):
        nonlocal count
        scores, count = run(rows, cache), count + 1
        if count > passes and way == "interrupt":
            raise KeyboardInterrupt
        if count > passes:
            stopper.start()
            stopper.join(0.2)  # close waits for this pass
        return scores

    backend.forward = stopping_run
    try:
        list(stream)
    except KeyboardInterrupt:
        assert way == "interrupt"
    backend.forward = run
    assert (count, chat.messages[:2]) == (passes + 1, before)
    assert [message["role"] for message in chat.messages[2:]] in ([], ["user", "assistant"])
    reply = chat.send("Go on")
    assert (
        reply.token_ids == scripted_model(babble(90)).generate(chat.messages[:-1], max_tokens=30, tree="off").token_ids
    )


def test_a_stream_that_one_thread_abandons_does_not_block_another(storyteller, stories):
    abandoned = storyteller.stream(stories[0]["prompt"], budget=1)
    first = next(abandoned).token_ids
    with ThreadPoolExecutor() as pool:
        assert pool.submit(storyteller.generate, stories[1]["prompt"]).result(30).token_ids == stories[1]["greedy_ids"]
    assert first + [token for event in abandoned for token in event.token_ids] == stories[0]["greedy_ids"]


def test_a_request_can_be_cancelled_while_it_waits_for_its_turn():
    is_running, may_end = threading.Event(), threading.Event()
    model = scripted_model(lambda text: is_running.set() or (may_end.wait(30) and peak(64)))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(model.generate, "Hi", max_tokens=2)
        is_running.wait(30)
        second = pool.submit(list, stream := model.stream("Ho"))
        stream.cancel()
        assert (second.result(10)[-1].reply.finish_reason, first.done()) == ("cancelled", False)
        may_end.set()
        assert first.result().text == "aa"


def test_asyncio_streams_take_turns(storyteller, stories):
    async def tell(story):
        return [token async for event in storyteller.stream(story["prompt"]) for token in event.token_ids]

    async def tell_all():
        return await asyncio.gather(*map(tell, stories))

    assert asyncio.run(tell_all()) == [story["greedy_ids"] for story in stories]


def test_the_event_loop_runs_during_a_pass_and_a_cancelled_task_ends_the_reply():
    is_running, may_end = threading.Event(), threading.Event()
    model = scripted_model(lambda text: is_running.set() or (may_end.wait(30) and peak(64)), context=10**6)

    async def read():
        return [event async for event in model.stream("Hi")]

    async def cancel_it():
        task = asyncio.create_task(read())
        await asyncio.to_thread(is_running.wait, 30)
        task.cancel()
        await asyncio.sleep(0.01)
        may_end.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_it())
    assert len(last_cache_of(model).tokens) <= len(model.tokenize("Hi"))
    assert model.generate("Hi", max_tokens=2).text == "aa"


def test_chats_on_two_models_in_four_threads_each_get_what_they_would_alone(storyteller, drafted_story, stories):
    def converse(model, seed):
        chat = model.chat(temperature=1.2, seed=seed, max_tokens=20)
        return [[event.text for event in chat.stream(story["prompt"])] and chat.messages[-1] for story in stories[:3]]

    alone = [converse(storyteller, seed) for seed in range(4)]
    with treespec.load(drafted_story("dflash").folder) as other, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(converse, [storyteller, other] * 2, range(4))) == alone


def test_closing_gives_the_memory_back(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model", hidden_size=512, intermediate_size=4096)
    bundle, closed, levels = quick_export(checkpoint).folder, [], []
    weights = (bundle / "weights.bin").stat().st_size
    gc.collect()
    for _ in range(20):
        with treespec.load(bundle, backend="cpu") as model:
            next(stream := model.stream("Hi", budget=3))
        closed.append((model, stream))  # an app may well keep them
        levels.append(psutil.Process().memory_info().rss)
    assert weights > 50e6
    assert max(levels[10:]) - max(levels[:5]) < weights / 2


def test_folders_with_spaces_and_accents_and_a_legacy_console_do_no_harm(data, storyteller, tmp_path):
    root = tmp_path / "modèle 模型"
    checkpoint = shutil.copytree(data / "storyteller", root / "le modèle 模型")
    template = json.loads((checkpoint / "tokenizer_config.json").read_bytes())["chat_template"]
    (checkpoint / "chat_template.jinja").write_text("系统 → " + template, "utf-8")
    (root / "temp").mkdir()
    env = {"TREESPEC_HOME": str(root / "cache"), **dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(root / "temp"))}
    env |= {"PYTHONIOENCODING": "cp1252"}
    succeeded(run_export(checkpoint, "-o", root / "bundle", "--backend", "cpu", "--warm-prompts", 2, env=env))
    lines = f"你好 🙂\n/save {root / 'chat.json'}\n".encode()
    for model in (checkpoint, root / "bundle"):
        result = run_treespec("chat", model, "--backend", "cpu", "--regex", "日本語 🙂", stdin=lines, env=env)
        assert succeeded(result) == "日本語 🙂\n"
        assert json.loads((root / "chat.json").read_bytes())["messages"][0]["content"] == "你好 🙂"
    assert "le modèle 模型" in succeeded(run_treespec("list", env=env))
    with treespec.load(root / "bundle", backend="cpu") as model:
        start = storyteller.tokenize("系统 →", raw=True)
        assert model.tokenize("Hi")[: len(start)] == start
