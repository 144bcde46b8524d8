"""An install whose C++ could not be built still exports, runs every tree rule, and says what is slower."""

import pytest

import treespec
import treespec_cpu
from treespec.core.options import NEURAL_RULES, TREE_RULES
from treespec.drafters.base import Limits
from treespec.drafters.ngram import native
from treespec.drafters.ngram.prompt_lookup import PromptLookupDrafter
from treespec_export.pipeline import export


@pytest.fixture
def remove_libraries(monkeypatch, tmp_path):
    """Call it to make both libraries missing for the rest of the test."""

    def clear_caches():
        native.load_library.cache_clear()
        treespec_cpu.load_library.cache_clear()

    def remove():
        for module in (native, treespec_cpu):
            monkeypatch.setattr(module, "library_path", lambda source: tmp_path / "absent")
        clear_caches()

    yield remove
    clear_caches()


@pytest.mark.parametrize("drafter", [None, "domino", "itself"])
def test_every_rule_runs_and_drafts(drafted_story, story_bundle, stories, drafter, remove_libraries, caplog):
    folder = drafted_story(drafter).folder if drafter else story_bundle
    remove_libraries()
    # The model is shown its own story first, so that even prompt lookup has something to find.
    question = {"role": "user", "content": stories[0]["prompt"]}
    messages = [question, {"role": "assistant", "content": stories[0]["greedy_text"]}, question]
    with treespec.load(folder, backend="cpu") as model:
        assert "simpler drafter" in caplog.text and "slower operators" in caplog.text
        plain = model.generate(messages, tree="off", max_tokens=60)
        for rule in sorted(set(TREE_RULES) - {"off", *(() if drafter else NEURAL_RULES)}):
            for budget in (None, 7):
                reply = model.generate(messages, tree=rule, budget=budget, max_tokens=60)
                assert reply.token_ids == plain.token_ids, rule
            assert max(reply.accepted) > 1 or rule == "bastion", rule  # whose sizes depend on the machine


def test_a_bundle_that_it_exports_runs_with_the_compiled_drafter_too(data, stories, tmp_path, remove_libraries, caplog):
    library = native.library_path
    remove_libraries()
    bundle, _ = export(data / "storyteller", tmp_path / "bundle", precision="fp32", backends=["cpu"])
    assert "empty warm table" in caplog.text
    native.library_path = library
    native.load_library.cache_clear()
    with treespec.load(bundle.folder, backend="cpu") as model:
        first, second = (model.generate(stories[0]["prompt"], budget=7) for _ in range(2))
    assert first.token_ids == second.token_ids == stories[0]["greedy_ids"]
    assert len(second.accepted) < len(first.accepted) / 1.5  # only the compiled drafter learns across requests


def test_prompt_lookup_follows_the_longest_and_latest_match():
    drafter = PromptLookupDrafter()
    drafter.begin([1, 2, 3, 4, 9, 2, 3, 5, 6, 1, 2], 0)
    assert drafter.propose(Limits(3, 9)).tree.tokens == [2, 3, 4, 9]
    drafter.extend([7, 2, 3])
    assert drafter.propose(Limits(9, 2)).tree.tokens == [3, 5, 6]
    drafter.extend([8])
    assert drafter.propose(Limits(9, 9)).tree.tokens == [8]
