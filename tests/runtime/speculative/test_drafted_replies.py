"""Every drafter under every rule writes what plain decoding does."""

import json
from contextlib import closing

import numpy as np
import pytest
from scipy.special import log_softmax

import treespec
from checkpoints import edit_tensors, make_checkpoint, quick_export, random_ids, reference_logits, reference_model
from commands import run_treespec, succeeded
from internals import loaded_of
from treespec import TreespecError
from treespec.backends.cpu.backend import CpuBackend
from treespec.core.beam_search import CHILDREN, BeamSearchConfig
from treespec.core.options import TREE_RULES
from treespec.core.tree import Tree
from treespec.drafters.neural.draft_model import DraftModel

DRAFTERS = ["dflash", "domino", "dspark", "itself"]
RULES = [{"tree": rule} for rule in TREE_RULES if rule != "off"] + [{"budget": 1}, {"budget": 40}]
SAMPLING = [{}, {"temperature": 1.3, "seed": 3}, {"temperature": 0.8, "top_k": 9, "repetition_penalty": 1.2, "seed": 4}]


@pytest.mark.parametrize("sampling", SAMPLING, ids=str)
@pytest.mark.parametrize("name", DRAFTERS)
def test_over_several_turns(drafted_story, storyteller, stories, name, sampling):
    def turns(model, rules):
        chat = model.chat(max_tokens=30, **sampling)
        return [chat.send(story["prompt"], **rule) for story, rule in zip(stories, rules, strict=False)]

    plain = [reply.token_ids for reply in turns(storyteller, [{"tree": "off"}] * 3)]
    with treespec.load(drafted_story(name).folder) as model:
        for rule in RULES:
            replies = turns(model, [rule, {"tree": "off"}, rule])
            assert [reply.token_ids for reply in replies] == plain
            # Goose computes again what it has no logits of.
            assert replies[2].cached_tokens > replies[1].prompt_tokens or rule == {"tree": "goose"}


@pytest.mark.parametrize("name", DRAFTERS)
def test_at_the_end_of_the_context(drafted_story, stories, name):
    story = stories[0]
    for room in (1, 2, 4, 21):
        with treespec.load(drafted_story(name).folder, context=len(story["prompt_ids"]) + room) as model:
            for rule in RULES:
                reply = model.generate(story["prompt"], **rule)
                assert (reply.token_ids, reply.finish_reason) == (story["greedy_ids"][:room], "context")


def test_a_model_that_drafts_for_itself_is_always_right(drafted_story, stories):
    with treespec.load(drafted_story("itself").folder) as model:
        for story in stories[:2]:
            assert set(model.generate(story["prompt"], tree="chain").accepted[:-1]) == {9}


def test_a_draft_model_that_fails_costs_only_its_drafts(drafted_story, stories, caplog):
    with treespec.load(drafted_story("itself").folder) as model:
        next(stream := model.stream(stories[0]["prompt"], tree="chain"))
        loaded_of(model).decoder.neural.caches.caches[-1].overwrite(9, np.nan)
        assert list(stream)[-1].reply.token_ids == stories[0]["greedy_ids"]
        assert caplog.text.count("The drafter failed") == 1
        assert model.generate(stories[0]["prompt"], tree="chain").accepted[0] == 9


def test_a_draft_models_beams_match_transformers_and_accepted_ones_are_not_computed_again(tmp_path):
    folder, text = make_checkpoint(tmp_path / "model"), random_ids(12)
    reference, rows = reference_model(folder), []
    with closing(CpuBackend(quick_export(folder), 64, 1)) as backend:
        run, drafter = backend.forward, DraftModel(backend, 258, 258).new_drafter(None)
        backend.forward = lambda each, cache: rows.append(len(each.tokens)) or run(each, cache)
        drafter.begin(text)
        for _ in range(3):
            rows.clear()
            (result,), paths = drafter.predict(text, BeamSearchConfig(3, 4)), [[]]
            for depth in range(4):
                for beam, path in enumerate(paths):
                    logits = reference_logits(reference, text + path)[-1]
                    best = np.argsort(-logits)[:64]
                    assert result.ids[depth, beam].tolist() == best[:CHILDREN].tolist()
                    np.testing.assert_allclose(result.log_probs[depth, beam], log_softmax(logits[best])[:16], atol=1e-4)
                paths = [[*paths[at // CHILDREN], result.ids[depth].item(at)] for at in result.chosen[depth]]
            text += [*paths[2][:3], 5]
    assert rows == [1, 3, 3, 3]


def test_under_auto_a_draft_model_goes_several_deep_in_a_pass_and_matches_transformers(tmp_path):
    folder, text = make_checkpoint(tmp_path / "model"), random_ids(12)
    reference, tree = reference_model(folder), Tree.root(text[-1])
    paths = [[]]
    for parent, rank in [(0, 0), (1, 2), (0, 5), (2, 1), (3, 0)]:
        token = int(np.argsort(-reference_logits(reference, text + paths[parent])[-1])[rank])
        tree.add(parent, token, tree.probabilities[parent] / 2)
        paths.append([*paths[parent], token])
    with closing(CpuBackend(quick_export(folder), 64, 1)) as backend:
        drafter = DraftModel(backend, 258, 258).new_drafter(None)
        drafter.begin(text)
        drafter.evaluate(text, tree.prefix(4))
        assert drafter.expected_gain(tree.prefix(4)) == 0 < drafter.expected_gain(tree)
        (result,) = drafter.evaluate(text, tree)
        assert drafter.passes == 2
        for path in paths:
            node = Tree(result.tokens, result.parents, [], [], []).find(path)
            expected = np.argsort(-reference_logits(reference, text + path)[-1])[:CHILDREN]
            assert result.ids[node].tolist() == expected.tolist()
        drafter.prefill([*text, *paths[4], 7], 0)
        assert drafter.runner.cache.tokens == text + paths[4]  # from the rows that it had


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_reset_leaves_nothing_of_earlier_requests(drafted_story, stories, name):
    with treespec.load(drafted_story(name).folder) as model:
        options = {"budget": 12, "temperature": 1.5, "seed": 1, "max_tokens": 60}
        first = model.generate(stories[0]["prompt"], **options)
        model.generate(stories[1]["prompt"], **options)
        model.reset()
        assert model.generate(stories[0]["prompt"], **options).accepted == first.accepted


@pytest.mark.parametrize("rows", [(258, 272), (272, 258)])
def test_padding_alone_does_not_part_a_pair_and_the_drafters_context_may_be_shorter(tmp_path, rows):
    target = make_checkpoint(tmp_path / "target", vocab_size=rows[0])
    drafter = make_checkpoint(tmp_path / "drafter", vocab_size=rows[1], max_position_embeddings=32)
    for folder in (target, drafter):  # so that padding would win, and the end token never does
        edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][258:].mul_(20))
        edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][257].zero_())
    with treespec.load(quick_export(target, drafter=drafter).folder, context=128) as model:
        for prompt in ("a" * 20, "abc" * 20):
            plain = model.generate(prompt, tree="off", raw=True).token_ids
            assert len(plain) > 32 and max(plain) < 258
            assert all(model.generate(prompt, raw=True, **rule).token_ids == plain for rule in RULES)


@pytest.mark.parametrize("larger", ["target", "drafter"])
def test_either_may_have_an_added_token_that_the_other_lacks(tmp_path, larger):
    folders = {
        name: make_checkpoint(tmp_path / name, vocab_size=258 + (name == larger)) for name in ("target", "drafter")
    }
    path = folders[larger] / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": {"258": {"content": "<x>"}}}))
    edit_tensors(folders[larger], lambda tensors: tensors["lm_head.weight"][258:].mul_(9))
    with treespec.load(quick_export(folders["target"], drafter=folders["drafter"]).folder) as model:
        plain = model.generate("a<x>", tree="off", max_tokens=30).token_ids
        assert all(model.generate("a<x>", max_tokens=30, **rule).token_ids == plain for rule in RULES)


def test_a_drafter_may_be_named_when_the_model_is_loaded(data, story_bundle, stories, empty_home):
    prompt, drafter = stories[0]["prompt"], data / "drafters" / "domino"
    result = run_treespec("run", data / "storyteller", prompt, "--drafter", drafter, "--tree", "dartree", "--json")
    assert len(json.loads(succeeded(result))["accepted"]) < len(stories[0]["greedy_ids"]) / 5
    (cached,) = (empty_home / "bundles").iterdir()
    written = cached.stat().st_mtime_ns
    treespec.load(data / "storyteller", drafter=drafter).close()
    assert [path.stat().st_mtime_ns for path in (empty_home / "bundles").iterdir()] == [written]

    with treespec.load(story_bundle, drafter=story_bundle) as model:
        assert model.generate(prompt, tree="chain").accepted[0] == 9
    with pytest.raises(TreespecError, match="exported with that model"):
        treespec.load(story_bundle, drafter=drafter)
