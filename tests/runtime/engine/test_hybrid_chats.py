"""A hybrid model's conversations start from checkpoints, and get the replies of a cold start."""

import random
from functools import cache
from itertools import islice
from string import ascii_lowercase

import pytest
from tokenizers import Tokenizer

import treespec
from byte_text import EOS, byte_tokenizer
from checkpoints import edit_json, quick_export
from hybrid_checkpoints import make_hybrid
from internals import last_cache_of, loaded_of, run_at_once
from qwen_templates import ADDED, SPECIAL, VERSIONS, qwen_template
from scripted import PROFILE_KEY, HybridCache, ScriptedBackend, babble, peak, random_trees, saying_model, scripted_model
from treespec.profiling.passes import PassTimer

SYSTEM = "You keep the lighthouse of Skarn, and answer the sailors in few words. "
MARGIN = 64  # the tokens that a turn may compute besides the last answer and the new message
COLD = {"tree": "off"}


def user(text):
    return {"role": "user", "content": text}


def prefilled(reply):
    return reply.prompt_tokens - reply.cached_tokens


def thinking_model(version):
    pieces = ("The sailor is lost.\n" * 9, "</think>", "\n\n", "Steer north.", "<|im_end|>")
    return saying_model(
        *pieces, added=ADDED, special=SPECIAL, template=qwen_template(version), is_hybrid=True, context=8192
    )


@pytest.mark.parametrize("limit", [0, 1 << 30])
@pytest.mark.parametrize("tree", ["auto", "goose"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_turn_computes_the_last_answer_and_the_new_message_with_one_cut(version, tree, limit):
    model = thinking_model(version)
    loaded_of(model).decoder.caches.limit, backend = limit, loaded_of(model).backend
    backend.prefill_chunk, chat = 128, model.chat(system=SYSTEM, tree=tree, budget=4)
    for turn in range(4):
        backend.passes.clear()
        reply = chat.send(question := f"Where is harbour {turn}?")
        assert not turn or sum(backend.passes[:2]) == prefilled(reply) <= len("Steer north." + question) + MARGIN


@pytest.mark.parametrize("version", VERSIONS)
def test_thinking_that_was_cut_short_is_no_answer_and_is_not_computed_again(version):
    chat = thinking_model(version).chat(system=SYSTEM, **COLD)
    thought = "".join(event.text for event in islice(chat.stream("Where?"), 95))  # its reader leaves, as after Ctrl-C
    assert len(thought) > MARGIN
    assert chat.messages[-1] == {"role": "assistant", "content": "", "reasoning_content": thought}
    assert prefilled(reply := chat.send("Why?")) <= len("Why?") + MARGIN
    assert reply.answer == "Steer north." and chat.messages[-1] == {"role": "assistant", "content": reply.text}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_question_after_a_loop_of_calls_starts_where_the_loop_began(version):
    model, messages = thinking_model(version), [user(SYSTEM)]
    loaded_of(model).decoder.caches.limit = 0
    options = {"chat_template_kwargs": {"preserve_thinking": False}, "max_tokens": 1}
    first = model.generate(messages, **options)
    for step in range(3):
        call = {"id": "1", "function": {"name": "look", "arguments": {"step": step}}}
        messages += [
            {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "content": "Fog"},
        ]
        assert prefilled(model.generate(messages, **options)) < 150
    last = model.generate([*messages, {"role": "assistant", "content": "Fog."}, user("Why?")], **options)
    assert first.prompt_tokens - 20 < last.cached_tokens < first.prompt_tokens


@pytest.mark.parametrize("ends_by", ["its end token", "max_tokens"])
def test_nothing_is_committed_past_a_replys_end(ends_by):
    text = [*range(40, 70), EOS, *range(70, 90)]
    drafter = random_trees(text, 1.0, 40, 258)
    model = scripted_model(lambda seen: peak(text[len(seen)]), drafter, is_hybrid=True)
    reply = model.generate(text[:20], raw=True, max_tokens=5 if ends_by == "max_tokens" else 25)
    assert max(reply.accepted) > 1 and last_cache_of(model).tokens == text[: 19 + len(reply.token_ids)]


@pytest.mark.parametrize("max_sequences", [1, 8])
@pytest.mark.parametrize("limit", [0, 1 << 30])
def test_requests_that_come_together_prefill_their_common_prefix_once(max_sequences, limit):
    model = scripted_model(babble(), is_hybrid=True, max_sequences=max_sequences)
    loaded_of(model).decoder.caches.limit = limit
    requests = [([1] * (100 + index) + [2 + index] * 50, {"raw": True, "max_tokens": 5}) for index in range(5)]
    replies = run_at_once(model, requests)
    if limit:
        assert [reply.cached_tokens for reply in replies] == [0, *[100] * 4]
    alone = scripted_model(babble())
    assert [reply.token_ids for reply in replies] == [
        alone.generate(ids, **options).token_ids for ids, options in requests
    ]


@pytest.mark.parametrize("seed", range(2))
def test_replies_that_outgrow_the_limit_are_preempted_and_resume(seed):
    generator, script = random.Random(seed), lambda text: babble()(text) - peak(EOS)
    model, alone = scripted_model(script, is_hybrid=True, context=1024), scripted_model(script, context=1024)
    pool, starts = loaded_of(model).decoder.caches, []
    pool.limit, acquire = generator.randrange(1000, 1100) * HybridCache.token_bytes, pool.acquire
    pool.acquire = lambda *given, **named: starts.append(1) or acquire(*given, **named)
    requests = [([1] * 40 + [token] * generator.randrange(1, 40), {"raw": True, "max_tokens": 300}) for token in (2, 3)]
    replies = run_at_once(model, requests)
    assert len(starts) > len(requests) and pool.nbytes <= pool.limit
    assert [reply.token_ids for reply in replies] == [
        alone.generate(ids, **options, **COLD).token_ids for ids, options in requests
    ]


def test_a_timed_pass_replays_a_token_as_a_round_does():
    backend, replayed = ScriptedBackend(babble(), is_hybrid=True), []
    cache = backend.new_cache()
    cache.check, cache._compact, backend.new_cache = lambda: None, replayed.append, lambda: cache
    timer = PassTimer(backend, PROFILE_KEY)
    for context in (50, 50, 50, 20):
        timer.time(context, 4)
        assert backend.context == context
    assert replayed == [[0]] * 2


@pytest.fixture(scope="module")
def chat_bundle(tmp_path_factory):
    """Call it for a tiny hybrid model with Qwen's tokens and template."""

    @cache
    def bundle(precision, version, mtp, backend="cpu"):
        sizes = {"vocab_size": 258 + len(SPECIAL) + len(ADDED), "max_position_embeddings": 4096}
        folder = make_hybrid(tmp_path_factory.mktemp("hybrid") / "model", mtp=mtp, **sizes)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(SPECIAL))
        tokenizer.add_tokens(list(ADDED))
        tokenizer.save(str(folder / "tokenizer.json"))
        edit_json(folder / "tokenizer_config.json", chat_template=qwen_template(version))
        return quick_export(folder, precision, backends=[backend]).folder

    return bundle


def cold_reply(model, prompt, **options):
    model.reset()
    reply = model.generate(prompt, **options | COLD)
    assert not reply.cached_tokens
    return reply


# The model is random, so it is made to write letters. Log-probabilities would show one wrong bit in the state.
THINKING = {
    "think": True,
    "thinking_budget": 70,
    "regex": "[a-z]{20}",
    "temperature": 1,
    "seed": 1,
    "logprobs": 2,
    "budget": 6,
}


@pytest.mark.parametrize("version", [pytest.param("3.5", marks=pytest.mark.large), "3.6", "3.8"])
def test_turn_10_of_a_chat_with_thinking_computes_the_last_answer_and_the_new_message(chat_bundle, version):
    options = THINKING | {"logit_bias": dict.fromkeys(byte_tokenizer().encode(ascii_lowercase).ids, 30)}
    with treespec.load(chat_bundle("int8", version, False), context=4096, threads=1) as model:
        chat = model.chat(system=SYSTEM, **options)
        *_, before, last = [chat.send(question := f"Where is harbour number {turn}?") for turn in range(10)]
        assert before.thinking_tokens > MARGIN and len(before.answer) == 20
        assert prefilled(last) <= len(before.answer) + len(question) + MARGIN
        assert last.logprobs == cold_reply(model, chat.messages[:-1], **options).logprobs


def history(turns):
    answer = {"role": "assistant", "content": "Steer north until you see the lamp, and then turn to the east."}
    return [each for turn in range(turns) for each in (user(f"Where is harbour {turn}?"), answer)]


@pytest.mark.parametrize(("precision", "mtp"), [("int8", False), ("int4", True)])
def test_a_retry_an_edit_and_another_conversation_get_the_replies_of_a_cold_start(chat_bundle, precision, mtp):
    options = {"system": SYSTEM, "max_tokens": 12, "logprobs": 2, "budget": 6}
    prompts = [[*history(6), user("And home?")]] * 2 + [[*history(5), user("Or Oslo?")], [user("Who are you?")]]
    with treespec.load(chat_bundle(precision, "3.6", mtp), context=1024, threads=1) as model:
        replies = [model.generate(prompt, **options) for prompt in prompts]
        header = len("assistant") + 5  # the tokens from the line break before it to that after <think>
        new = [header, *(len(prompt[-1]["content"]) + 2 + header for prompt in prompts[2:])]
        assert [prefilled(reply) for reply in replies[1:]] == new
        assert [reply.logprobs for reply in replies] == [
            cold_reply(model, each, **options).logprobs for each in prompts
        ]


@pytest.mark.parametrize(("precision", "mtp"), [("int8", False), ("int4", True)])
def test_several_clients_with_formats_get_the_replies_of_a_cold_start(chat_bundle, precision, mtp):
    formats = [
        {},
        {"schema": {"type": "object", "properties": {"north": {"type": "boolean"}}, "required": ["north"]}},
        {"grammar": 'root ::= "Steer " [a-z]+ " and then " [a-z]+'},
        {"tree": "goose"},
    ]
    shared = {"system": SYSTEM, "max_tokens": 24, "logprobs": 2, "temperature": 1, "budget": 6}
    requests = [
        ([user(f"{index}: which way is the harbour?")], shared | each | {"seed": index})
        for index, each in enumerate(formats)
    ]
    with treespec.load(chat_bundle(precision, "3.6", mtp), context=1024, threads=1) as model:
        backend, sizes = loaded_of(model).backend, []
        forward_many = backend.forward_many
        backend.forward_many = lambda batches: sizes.append(len(batches)) or forward_many(batches)
        first = run_at_once(model, requests)
        later = [
            ([*prompt, {"role": "assistant", "content": "North."}, user("Why?")], options)
            for prompt, options in requests
        ]
        second = run_at_once(model, later)
        assert max(sizes) == len(requests) and all(reply.cached_tokens > len(SYSTEM) for reply in first[1:])
        assert all(prefilled(reply) <= len("North.Why?") + MARGIN for reply in second)
        for reply, (prompt, options) in zip([*first, *second], [*requests, *later], strict=True):
            assert reply.logprobs == cold_reply(model, prompt, **options).logprobs


@pytest.mark.parametrize("kernels", ["", "onnxruntime"])
def test_a_chat_goes_on_from_disk(chat_bundle, tmp_path, kernels, monkeypatch):
    monkeypatch.setenv("TREESPEC_CPU_KERNELS", kernels)
    options, prompt = {"max_tokens": 4, "logprobs": 2, **COLD}, [*history(2), user("And home?")]
    with treespec.load(chat_bundle("int8", "3.6", False), context=1024, threads=1, cache_dir=tmp_path) as model:
        first = model.generate(prompt[:-2], **options)
    with treespec.load(chat_bundle("int8", "3.6", False), context=1024, threads=1, cache_dir=tmp_path) as model:
        reply, cold = model.generate(prompt, **options), cold_reply(model, prompt, **options)
    assert reply.cached_tokens == first.prompt_tokens - 14
    assert reply.token_ids == cold.token_ids and (kernels or reply.logprobs == cold.logprobs)


@pytest.mark.parametrize("tree", ["auto", "ddtree"])
@pytest.mark.parametrize("target", ["the same vocabulary", "another"])
def test_a_hybrid_draft_model_reads_only_what_is_new(chat_bundle, story_bundle, target, tree, caplog):
    folder, is_same = chat_bundle("int8", "3.6", False), target == "the same vocabulary"
    with treespec.load(
        folder if is_same else story_bundle, drafter=folder, context=None if not is_same else 1024, threads=1
    ) as model:
        options = {"max_tokens": 12, "budget": 8, "tree": tree}
        draft = loaded_of(model).decoder.neural.backend
        forward, starts = draft.forward, []
        draft.forward = lambda batch, cache: starts.append(len(cache.tokens)) or forward(batch, cache)
        prompts, reached = [[*history(turn), user(f"Where is harbour {turn}?")] for turn in range(3)], []
        for prompt in prompts:
            starts.clear()
            reply = model.generate(prompt, **options)
            reached.append(starts[0])
        assert reached[0] == 0 < reached[1] < reached[2] and "failed" not in caplog.text
        assert not is_same or (max(reply.accepted) > 2 and reached[2] >= reply.cached_tokens - 16)
        assert reply.token_ids == cold_reply(model, prompt, max_tokens=12).token_ids


@pytest.mark.large
def test_checkpoints_in_memory_and_on_disk_serve_the_simulated_gpu(chat_bundle, simulate, tmp_path):
    simulate()
    folder, options = chat_bundle("int8", "3.6", True, "cuda-native"), {"max_tokens": 3, "logprobs": 2, "budget": 2}
    prompts = [[{"role": "system", "content": SYSTEM[:40]}, user(text)] for text in ("Where is the harbour?", "Who?")]
    settings = {"backend": "cuda-native", "context": 256, "cache_dir": tmp_path}
    with treespec.load(folder, **settings) as model:
        cold, other, retry = (model.generate(prompts[index], **options) for index in (0, 1, 0))
    with treespec.load(folder, **settings) as model:
        stored = model.generate(prompts[0], **options)
        assert other.logprobs == cold_reply(model, prompts[1], **options).logprobs
    assert cold.cached_tokens == 0 and 40 < other.cached_tokens < retry.cached_tokens == stored.cached_tokens
    assert retry.logprobs == stored.logprobs == cold.logprobs
