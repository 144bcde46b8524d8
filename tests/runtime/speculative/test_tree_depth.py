"""A backend's limit on the depth of trees holds for every rule, and changes no text."""

import pytest

import treespec
from internals import generate_observed, loaded_of
from scripted import babble, scripted_model
from treespec.core.options import NEURAL_RULES, TREE_RULES
from treespec.core.tree import Tree

LIMIT = 3


def deepest_and_ids(model, limit, prompt, **options):
    model.reset()
    loaded_of(model).backend.max_tree_depth = limit
    reply, steps = generate_observed(model, prompt, **options)
    return max(max(step.tree.depths) for step in steps if step.tree), reply.token_ids


@pytest.fixture(scope="module", params=[None, "domino", "itself"])
def model(request, drafted_story, story_bundle):
    with treespec.load(drafted_story(request.param).folder if request.param else story_bundle) as model:
        yield model


@pytest.mark.parametrize("regex", [None, "[^#]*"])
def test_every_rule_obeys_it(model, stories, regex):
    prompt = stories[0]["prompt"]
    for rule in set(TREE_RULES) - {"off", *(() if model.drafter else NEURAL_RULES)}:
        options = {"tree": rule, "budget": 31, "max_tokens": 60, "regex": regex}
        unlimited, expected = deepest_and_ids(model, None, prompt, **options)
        deepest, ids = deepest_and_ids(model, LIMIT, prompt, **options)
        assert deepest <= LIMIT and ids == expected, rule
        assert unlimited > LIMIT or rule == "bastion", rule  # whose sizes depend on the machine


@pytest.mark.parametrize("rule", ["auto", "chain", "goose", "bastion"])
def test_the_tokens_that_a_grammar_forces_obey_it(rule):
    model, options = scripted_model(babble()), {"tree": rule, "regex": "[ab]a long and certain stretch[ab]"}
    unlimited, expected = deepest_and_ids(model, None, "Hi", **options)
    assert unlimited > LIMIT
    assert deepest_and_ids(model, LIMIT, "Hi", **options) == (LIMIT, expected)


def test_a_tree_cut_at_a_depth_keeps_its_other_nodes_in_order():
    tree = Tree([9, 1, 2, 3, 4, 5], [-1, 0, 1, 2, 0, 4], [0, 1, 2, 3, 1, 2], [1, 0.5, 0.4, 0.3, 0.2, 0.1], [0] * 6)
    assert tree.within(2) == Tree([9, 1, 2, 4, 5], [-1, 0, 1, 0, 3], [0, 1, 2, 1, 2], [1, 0.5, 0.4, 0.2, 0.1], [0] * 5)
    assert (tree.within(3), tree.within(0)) == (tree, Tree.root(9))
