"""`Reply.estimated_speedup`, against the time that `--tree off` really takes under the same fake clock."""

import re
import time
from functools import partial
from itertools import cycle

import pytest

from byte_text import byte_tokenizer
from internals import engine_of, loaded_of
from scripted import PROFILE_KEY, peak, scripted_model
from treespec.cli.conversation import Conversation
from treespec.decoding.speculative import decoder
from treespec.decoding.speculative.sequence import SpeculativeSequence
from treespec.decoding.speculative.strategies import Strategies
from treespec.drafters.ngram.auto import AutoDrafter
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.profiling.profile import Profile
from treespec.sampling.sampler import Sampler

PHRASE = "the quick brown fox jumps over a lazy dog. "
SIZES = [1, 2, 4, 8, 16, 32, 128]


def cost(size, context):
    return (9 + size) * (1 + context / 500)


def timed_model(monkeypatch, load=lambda: 1, believed=cost):
    """A model that repeats a phrase, with a slip now and then."""
    spelled = byte_tokenizer().encode(PHRASE).ids
    model = scripted_model(lambda text: peak(spelled[(len(text) + (len(text) % 17 == 0)) % len(spelled)]))
    loaded = loaded_of(model)
    backend = loaded.backend
    backend.milliseconds = lambda size: load() * cost(size, backend.context)
    table = [[believed(size, context) for size in SIZES] for context in (0, 1024)]
    profile = Profile(PROFILE_KEY, "measured", "test", "test", SIZES, [0, 1024], table)
    loaded.decoder.strategies = Strategies(WarmTable.empty(), lambda _: profile, None)
    monkeypatch.setattr(time, "perf_counter", backend.clock)
    monkeypatch.setattr(decoder, "SpeculativeSequence", partial(SpeculativeSequence, clock=backend.clock))
    return model


def assert_estimate_is_right(model, tolerance, **options):
    reply, plain = (model.generate("Hi", **{"max_tokens": 400, **options, **each}) for each in ({}, {"tree": "off"}))
    assert (plain.token_ids, plain.estimated_speedup) == (reply.token_ids, None)
    assert reply.estimated_speedup == pytest.approx(plain.decode_s / reply.decode_s, rel=tolerance)
    return reply


@pytest.mark.parametrize("slowness", [1, 3])
@pytest.mark.parametrize("options", [{}, {"budget": 6}, {"tree": "chain"}, {"tree": "bastion"}, {"tree": "goose"}])
def test_every_rule_is_compared_with_plain_decoding_on_the_machine_as_it_is_now(monkeypatch, options, slowness):
    reply = assert_estimate_is_right(timed_model(monkeypatch, lambda: slowness), 0.05, **options)
    assert max(reply.accepted) > 3


def test_stalls_count_against_plain_decoding_too(monkeypatch):
    factors = cycle([1, 1, 1, 1, 4])
    assert_estimate_is_right(timed_model(monkeypatch, lambda: next(factors)), 0.1)


def test_a_profile_that_overstates_one_token_does_not_flatter_auto(monkeypatch):
    model = timed_model(monkeypatch, believed=lambda size, context: cost(size, context) * (2 if size == 1 else 1))
    assert_estimate_is_right(model, 0.1)


@pytest.mark.parametrize(("owner", "method"), [(AutoDrafter, "propose"), (AutoDrafter, "observe"), (Sampler, "choose")])
def test_drafting_counts_against_the_trees_and_sampling_against_both(monkeypatch, owner, method):
    model, original = timed_model(monkeypatch), getattr(owner, method)

    def slowly(*arguments):
        loaded_of(model).backend.clock.now += 0.01
        return original(*arguments)

    monkeypatch.setattr(owner, method, slowly)
    assert_estimate_is_right(model, 0.05, budget=6)


def test_tokens_past_the_end_of_the_reply_do_not_count(monkeypatch):
    model = timed_model(monkeypatch)
    whole = [model.generate("Hi", max_tokens=60, budget=30) for _ in range(3)][-1]  # by now the drafter knows it
    reply = assert_estimate_is_right(model, 0.05, budget=30, stop=whole.text[2:4])
    assert sum(reply.accepted) == 3 < whole.accepted[0]


def test_a_chats_total_weighs_each_reply_by_its_time(monkeypatch, capsys):
    def stats(tree):
        model = timed_model(monkeypatch)
        conversation = Conversation(engine_of(model), {"system": None, "tree": tree}, interactive=False)
        for line in ("/set max_tokens 10", "Hi", "/set max_tokens 300", "Go on", "/stats"):
            conversation.take(line)
        return capsys.readouterr().err.splitlines()[-1]

    fast, plain = stats("auto"), stats("off")
    speed, plain_speed = (float(re.search(r"([\d.]+) tokens/s", line)[1]) for line in (fast, plain))
    assert float(re.search(r"est\. ([\d.]+)x", fast)[1]) == pytest.approx(speed / plain_speed, abs=0.1)
    assert "est." not in plain


def test_a_reply_without_a_round_has_no_estimate(monkeypatch):
    assert timed_model(monkeypatch).generate("Hi", max_tokens=1).estimated_speedup is None
