"""Drafting with the trained hybrid model's MTP head, on prompts that it was not trained on."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from scipy.special import log_softmax

import treespec
from acceptance import tokens_per_round
from checkpoints import reference_model
from hybrid_checkpoints import ReferenceMtp
from internals import loaded_of
from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.core.beam_search import BEAMS, CHILDREN, BeamSearchConfig
from treespec.core.options import TREE_RULES
from treespec.core.tree import Tree
from treespec.drafters.neural.mtp import MtpDraftModel
from treespec.errors import BackendError

RULES = [{"tree": rule} for rule in TREE_RULES if rule != "off"] + [{"budget": 1}, {"budget": 40}]
SAMPLING = {"temperature": 1.3, "top_k": 9, "repetition_penalty": 1.2, "seed": 3}


@pytest.fixture(scope="module")
def _model(hybrid_story):
    with treespec.load(hybrid_story("int4").folder, backend="cpu") as model:
        yield model


@pytest.fixture
def model(_model):
    _model.reset()
    return _model


@pytest.fixture
def drafter(hybrid_story, stories):
    """A drafter, and the text at whose end it stands."""
    text = stories[0]["prompt_ids"] + stories[0]["greedy_ids"][:6]
    with closing(CpuBackend(hybrid_story(), 128, 1)) as backend:
        backend.forward(Batch.causal(text[:-1], 0), cache := backend.new_cache())
        cache.commit(range(len(text) - 1))
        yield MtpDraftModel(backend, 512, 504).new_drafter(cache), text


@pytest.fixture(scope="module")
def reference(data):
    return ReferenceMtp(reference_model(data / "hybrid"))


def wrap_head(model, monkeypatch, wrapper):
    """Have `wrapper(run, batch, cache)` take the place of the head's forward pass."""
    backend = loaded_of(model).backend
    run = backend.forward_mtp
    monkeypatch.setattr(backend, "forward_mtp", lambda batch, cache: wrapper(run, batch, cache))


def assert_predicts(reference, text, path, ids, log_probs):
    logits = reference.logits(text, path)[-1, :504]
    best = np.argsort(-logits)[:64]
    assert ids[0] == best[0]
    np.testing.assert_allclose(log_probs, log_softmax(logits[best])[:CHILDREN], atol=2e-3)
    np.testing.assert_allclose(logits[ids], logits[best[:CHILDREN]], atol=2e-3)


@pytest.mark.parametrize(("precision", "sampling"), [("int4", {}), ("int4", SAMPLING), ("fp32", {})], ids=str)
def test_every_rule_gives_the_plain_text_over_several_turns(hybrid_story, held_out_prompts, precision, sampling):
    def turns(rules):
        chat = model.chat(max_tokens=24, **sampling)
        return [chat.send(prompt, **rule).token_ids for prompt, rule in zip(held_out_prompts, rules, strict=False)]

    with treespec.load(hybrid_story(precision).folder, backend="cpu") as model:
        plain = turns([{"tree": "off"}] * 3)
        for rule in RULES:
            assert turns([rule, {"tree": "off"}, rule]) == plain


@pytest.mark.parametrize("room", [1, 2, 4, 21])
def test_at_the_end_of_the_context(model, hybrid_story, held_out_prompts, room):
    prompt = held_out_prompts[0]
    plain, context = model.generate(prompt, tree="off", max_tokens=room), len(model.tokenize(prompt)) + room
    with treespec.load(hybrid_story("int4").folder, backend="cpu", context=context) as short:
        for rule in RULES:
            reply = short.generate(prompt, **rule)
            assert (reply.token_ids, reply.finish_reason) == (plain.token_ids, "context")


@pytest.mark.parametrize("backend", ["cuda-native", pytest.param("tensorrt-rtx", marks=pytest.mark.large)])
def test_on_the_simulated_gpu_up_to_the_end_of_the_context(simulate, hybrid_story, stories, backend, caplog):
    simulate()
    context = len(stories[0]["prompt_ids"]) + 14
    with treespec.load(hybrid_story("int4", backend).folder, backend=backend, context=context) as model:
        plain = model.generate(stories[0]["prompt"], tree="off")
        for rule in RULES:
            reply = model.generate(stories[0]["prompt"], **rule)
            assert (reply.token_ids, reply.finish_reason) == (plain.token_ids, "context")
            assert max(reply.accepted) > 3 or rule not in ({"tree": "chain"}, {"budget": 40})
    assert "The drafter failed" not in caplog.text


def test_requests_that_share_passes_draft_as_they_do_alone(hybrid_story, held_out_prompts):
    def answer(prompt):
        reply = model.generate(prompt, tree="dominotree", max_tokens=60)
        return reply.token_ids, reply.accepted

    with treespec.load(hybrid_story("int4").folder, backend="cpu") as model, ThreadPoolExecutor(4) as pool:
        alone, backend, shared = list(map(answer, held_out_prompts[:4])), loaded_of(model).backend, []
        run = backend.forward_many
        backend.forward_many = lambda batches: shared.append(len(batches)) or run(batches)
        model.reset()
        assert list(pool.map(answer, held_out_prompts[:4])) == alone
        assert max(shared) > 1


def test_every_pass_is_one_that_a_gpu_can_run(model, held_out_prompts, monkeypatch):
    def check(run, batch, cache):
        assert batch.reduced_head and batch.size <= BEAMS and batch.first + BEAMS <= 256
        assert max(batch.tree.parents[batch.first :]) < batch.first
        firsts.append(batch.first)
        return run(batch, cache)

    firsts = []
    wrap_head(model, monkeypatch, check)
    for rule in ("auto", "bastion", "dominotree", "dartree"):
        model.generate(held_out_prompts[0], tree=rule, budget=127, max_tokens=24)
    assert max(firsts) > 128


def test_the_beams_match_transformers(drafter, reference):
    drafter, text = drafter
    (result,), paths = drafter.predict(text, BeamSearchConfig(3, 4)), [[]]
    for depth in range(4):
        for beam, path in enumerate(paths):
            assert_predicts(reference, text, path, result.ids[depth, beam], result.log_probs[depth, beam])
        steps = (divmod(child, CHILDREN) for child in result.chosen[depth].tolist())
        paths = [[*paths[beam], result.ids.item(depth, beam, rank)] for beam, rank in steps]
    assert drafter.passes == 4


def test_a_given_tree_is_evaluated_one_depth_in_each_pass(drafter, reference):
    drafter, text = drafter
    tree = Tree.root(text[-1])
    for parent, token, probability in [(0, 257, 0.9), (1, 486, 0.9), (2, 13, 0.9), (0, 259, 0.1), (4, 442, 0.0)]:
        tree.add(parent, token, probability)
    sizes, gains = [], []
    for _ in range(5):
        (predictions,) = drafter.evaluate(text, tree)
        sizes.append(len(predictions.tokens))
        gains.append(drafter.expected_gain(tree))
    assert (sizes, drafter.passes) == ([1, 3, 5, 6, 6], 4)
    # Acceptance stops at depth 3 with a chance of 0.9, and on the other branch at depth 1 with 0.1.
    assert gains == pytest.approx([1 / 3, 0.9 / 2, 0.9, 0, 0])
    paths = [[]]
    for parent, token in zip(predictions.parents[1:], predictions.tokens[1:], strict=True):
        paths.append([*paths[parent], token])
    for path, ids, log_probs in zip(paths, predictions.ids, predictions.log_probs, strict=True):
        assert_predicts(reference, text, path, ids, log_probs)


def test_acceptance_is_far_above_that_with_the_wrong_hidden_state(model, held_out_prompts, monkeypatch):
    def with_stale_state(run, batch, cache):
        if batch.first:
            return run(batch, cache)
        last_hidden = cache.state.arrays["last_hidden"]
        seen.append(last_hidden.copy())
        last_hidden[:] = seen[max(len(seen) - 2, 0)]  # that of the round before
        logits = run(batch, cache)
        last_hidden[:] = seen[-1]
        return logits

    right, seen = tokens_per_round(model, held_out_prompts[:12], tree="chain"), []
    wrap_head(model, monkeypatch, with_stale_state)
    wrong = tokens_per_round(model, held_out_prompts[:12], tree="chain")
    assert 1.3 * wrong < right < 8  # a chain that is always right would give almost 9


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 0}], ids=str)
def test_auto_at_16_nodes_beats_the_chain(model, held_out_prompts, sampling):
    chain, auto = (
        tokens_per_round(model, held_out_prompts[:20], **rule, **sampling)
        for rule in ({"tree": "chain"}, {"budget": 16})
    )
    assert auto >= 1.15 * chain


def test_after_a_reused_prefix_the_head_drafts_as_from_a_cold_start(model, held_out_prompts):
    prompt = model.tokenize(held_out_prompts[0])
    text = prompt + model.generate(prompt, raw=True, tree="off", max_tokens=20).token_ids
    continued, rewound = (model.generate(text, raw=True, tree="chain") for _ in range(2))
    model.reset()
    cold = model.generate(text, raw=True, tree="chain")
    for warm in (continued, rewound):
        assert (warm.token_ids, warm.accepted) == (cold.token_ids, cold.accepted)
        assert warm.cached_tokens > 16 > cold.cached_tokens


@pytest.mark.parametrize(("precision", "fault"), [("int4", "error"), ("int4", "nan"), ("fp32", "nan")])
def test_a_head_that_fails_costs_one_notice_and_only_its_drafts(
    hybrid_story, held_out_prompts, precision, fault, caplog
):
    def failing(run, batch, cache):
        if batch.first == 0 or len(cache.tokens) > 50:
            return run(batch, cache)
        if fault == "error":
            raise BackendError("It is broken.")
        cache.state.hidden_log[: batch.first] = np.nan
        return run(batch, cache)

    with treespec.load(hybrid_story(precision).folder, backend="cpu") as model, pytest.MonkeyPatch.context() as patch:
        plain = model.generate(held_out_prompts[0], tree="off")
        wrap_head(model, patch, failing)
        for rule in ({"tree": "chain"}, {"budget": 16}):
            reply = model.generate(held_out_prompts[0], **rule)
            assert (reply.token_ids, max(reply.accepted[-8:]) > 4) == (plain.token_ids, True)
        assert caplog.text.count("The drafter failed") == 1


def test_a_failure_that_empties_the_targets_cache_fails_the_request(model, held_out_prompts, monkeypatch):
    def failing(run, batch, cache):
        cache.truncate(0)
        raise BackendError("It is broken.")

    wrap_head(model, monkeypatch, failing)
    with pytest.raises(BackendError, match="It is broken"):
        model.generate(held_out_prompts[0], tree="chain")
