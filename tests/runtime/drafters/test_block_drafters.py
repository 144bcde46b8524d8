"""Block drafters against their authors' results, and their other layouts against a reference in torch."""

import heapq
import json
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax

import treespec
from caches import cache_of
from checkpoints import make_checkpoint, quick_export, random_ids, reference_model
from drafter_checkpoints import ReferenceDrafter, make_drafter
from treespec.backends.base import Batch
from treespec.backends.correction_head import CorrectionHead
from treespec.backends.cpu.backend import CpuBackend
from treespec.core.beam_search import BeamSearchConfig
from treespec.drafters.base import Limits
from treespec.drafters.neural.block_drafter import BlockDraftModel
from treespec.drafters.neural.rules import RULES, RuleDrafter

METHODS = ["dflash_chain", "dflash_ddtree", "domino_chain", "domino_dominotree", "domino_dartree", "dspark_chain"]


@pytest.fixture(scope="module")
def expected(data):
    return [json.loads(line) for line in (data / "drafters" / "expected.jsonl").read_text().splitlines()]


def commit(backend, tokens):
    cache_of(backend).truncate(0)
    backend.forward(Batch.causal(tokens, 0), cache_of(backend))
    cache_of(backend).commit(range(len(tokens)))


def first_tree(backend, bundle, rule, text, nodes=None):
    drafter = RuleDrafter(BlockDraftModel(backend, bundle).new_drafter(cache_of(backend)), RULES[rule])
    drafter.begin(text, 0)
    return drafter.propose(Limits(nodes or RULES[rule].nodes, 100)).tree


@pytest.mark.parametrize("name", ["dflash", "domino", "dspark"])
def test_logits_equal_the_authors(drafted_story, name, stories, expected, data):
    bundle, logits = drafted_story(name), load_file(data / "drafters" / "logits.safetensors")
    with closing(CpuBackend(bundle, 64, 1)) as backend:
        for index, story in enumerate(stories):
            commit(backend, story["prompt_ids"])
            path = [story["greedy_ids"][0], *expected[index][f"{name}_chain"]["first_draft"]]
            output = backend.draft(path[0], BeamSearchConfig(0, len(path) - 1), cache_of(backend))
            base = [output.full(depth) for depth in range(len(path) - 1)]
            np.testing.assert_allclose(base, logits[f"{name}.base_logits.{index}"], atol=1e-4)
            if name != "dflash":
                expand = CorrectionHead(bundle).expansion(output, exact=True)
                for depth, row in enumerate(log_softmax(logits[f"{name}.corrected_logits.{index}"], axis=1)):
                    (ids,), (log_probs,) = expand(depth, np.array([0]), np.array(path[depth : depth + 1]))
                    assert ids.tolist() == np.argsort(-row)[: len(ids)].tolist()
                    np.testing.assert_allclose(log_probs, row[ids], atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_first_trees_and_every_round_equal_the_authors(drafted_story, method, stories, expected):
    name, rule = method.split("_")
    bundle = drafted_story(name)
    with treespec.load(bundle.folder) as model, closing(CpuBackend(bundle, 64, 1)) as backend:
        for story, results in zip(stories, (each[method] for each in expected), strict=True):
            model.generate(story["prompt"], max_tokens=30)  # whatever it learns, and a prefix to reuse
            reply = model.generate(story["prompt"], tree=rule)
            assert (reply.token_ids, reply.accepted) == (story["greedy_ids"], results["accepted"])
            assert reply.cached_tokens == len(story["prompt_ids"]) - 1

            commit(backend, story["prompt_ids"])
            tree = first_tree(backend, bundle, rule, story["prompt_ids"] + story["greedy_ids"][:1])
            if rule == "chain":
                assert tree.tokens[1:] == results["first_draft"]
            else:
                assert (tree.tokens, tree.parents) == (
                    results["first_tree"]["tokens"],
                    results["first_tree"]["parents"],
                )
            if log_probs := results.get("first_tree", {}).get("log_probs"):
                np.testing.assert_allclose(np.log(tree.probabilities), log_probs, atol=2e-4)


def test_bastion_takes_a_prefix_of_ddtree_and_a_budget_caps_each_rule(drafted_story, stories):
    bundle, story = drafted_story("dflash"), stories[0]
    with closing(CpuBackend(bundle, 64, 1)) as backend:
        commit(backend, story["prompt_ids"])
        text = story["prompt_ids"] + story["greedy_ids"][:1]
        assert first_tree(backend, bundle, "bastion", text).prefix(17) == first_tree(backend, bundle, "ddtree", text)
    with treespec.load(bundle.folder) as model:
        for rule, rows in {"chain": 8, "ddtree": 17, "dominotree": 17, "dartree": 65}.items():
            assert set(model.generate(story["prompt"], tree=rule).tree_sizes) == {rows}
        for rule in RULES:
            assert max(model.generate(story["prompt"], tree=rule, budget=3).tree_sizes) == 4


def test_the_drafter_shares_the_embedding_and_head_that_it_has_copies_of(drafted_story):
    manifest = drafted_story("dspark").manifest
    assert (manifest.block_drafter.embedding, manifest.block_drafter.head) == ("head", "head")
    assert [name for name, tensor in manifest.tensors.items() if tensor.shape == [512, 64]] == ["head"]


def test_thinking_is_off_by_default_with_a_block_drafter(tmp_path):
    target = make_checkpoint(tmp_path / "target")
    (target / "chat_template.jinja").write_text("{{ enable_thinking if enable_thinking is defined else 'unset' }}")
    for drafter, default in [(make_drafter(tmp_path / "drafter", target, "dflash"), "False"), (target, "unset")]:
        with treespec.load(quick_export(target, drafter=drafter).folder) as model:
            assert model.tokenize("Hi") == model.tokenize(default, raw=True)
            assert model.tokenize("Hi", think=True) == model.tokenize("True", raw=True)


LAYOUTS = {
    "taps at both ends, out of order": ("dflash", {"target_layer_ids": [2, -1, 0], "attention_bias": True}),
    "unshifted and corrected throughout": ("domino", {"target_layer_ids": [1]}),
    "two plain depths": ("domino", {"shift_label": True, "pure_draft_prefix_len": 2}),
    "its own embedding and head": ("dspark", {"own_tables": True}),
    "no markov head": ("dspark", {"markov_rank": 0}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts_follow_commits_and_rewinds_and_give_the_tree_of_a_search_node_by_node(tmp_path, layout):
    family, changes = LAYOUTS[layout]
    target = make_checkpoint(tmp_path / "target", num_hidden_layers=3)
    drafter = make_drafter(tmp_path / "drafter", target, family, **changes)
    bundle, reference = quick_export(target, drafter=drafter), ReferenceDrafter(drafter, reference_model(target))
    text = random_ids(20)
    with closing(CpuBackend(bundle, 22, 1)) as backend:
        commit(backend, [*text[:17], 1, 2, 3])
        cache_of(backend).truncate(17)
        visible = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], bool)
        backend.forward(
            Batch(np.array([text[17], 9, text[18], 9]), np.array([17, 18, 18, 19]), visible), cache_of(backend)
        )
        cache_of(backend).commit([0, 2])
        hidden = reference.hidden(text)
        output = backend.draft(text[-1], BeamSearchConfig(0, len(hidden)), cache_of(backend))
        np.testing.assert_allclose(output.hidden(), hidden, atol=1e-4)
        tree = first_tree(backend, bundle, "dominotree", text, 40)

    paths, waiting = [], [(0.0, text[-1:])]
    while len(paths) < 41:
        cost, path = heapq.heappop(waiting)
        paths.append((path, -cost))
        if len(path) <= len(hidden):
            base, corrected = reference.logits(hidden, path)
            candidates = base.argsort(descending=True)[: None if corrected is None else 64]
            best = (base if corrected is None else corrected)[candidates].log_softmax(0).topk(8)
            for log_prob, token in zip(best.values.tolist(), candidates[best.indices].tolist(), strict=True):
                heapq.heappush(waiting, (cost - log_prob, [*path, token]))
    assert [np.array(tree.tokens)[row].tolist() for row in tree.attention_mask()] == [path for path, _ in paths]
    np.testing.assert_allclose(np.log(tree.probabilities), [score for _, score in paths], atol=1e-3)
