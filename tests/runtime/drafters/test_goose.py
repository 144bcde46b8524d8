"""`--tree goose` against values worked by hand from the published rule."""

from collections import Counter

import numpy as np
import pytest

from scripted import logits_of
from treespec.core.tree import Tree
from treespec.drafters.base import Draft, Limits, Verification
from treespec.drafters.goose import GooseDrafter, GooseHistory

WHOLE = Limits(127, 127)
BRANCHES = list(range(200, 210))


def row(tokens=BRANCHES, slope=0.01):
    logits = np.full(256, -50.0)
    logits[tokens] = -slope * np.arange(len(tokens))
    return logits


def drafter_for(text, rows=None):
    """All but the last token are the prompt. By default each row has the same ten successors, nearly level."""
    drafter = GooseDrafter(GooseHistory())
    drafter.begin(text[:-1], 0)
    drafter.observe_prompt(0, logits_of(rows or [row()] * (len(text) - 1)))
    drafter.extend(text[-1:])
    return drafter


def spine_of(tree):
    return [token for token in tree.tokens[1:] if token not in BRANCHES]


def test_a_short_chain_gets_branches_that_thin_out_along_it():
    # A chain of 4 gives c = 0.3 and 72 nodes: 34 for the root, and 15, 7, 5 and 3 along the spine. A row holds 10.
    drafter = drafter_for([*BRANCHES, 1, 2, 3, 9, 1, 2, 3])
    tree = drafter.propose(WHOLE).tree
    assert (tree.tokens[:5], tree.parents[:5]) == ([3, 9, 1, 2, 3], [-1, 0, 1, 2, 3])
    children = Counter(tree.parents[5:])
    assert [children[node] for node in range(5)] == [10, 10, 7, 5, 3]
    # That leaves 32 for the queue. Its scores are just over 0.1, so it takes ceil(3.3), ceil(2.9), ceil(2.6), ...
    assert [children[node] for node in range(5, 9)] == [4, 3, 3, 3]
    assert len(tree) == 72


@pytest.mark.parametrize(("misses", "spine"), [(0, 91), (1, 89), (3, 87)])
def test_a_long_match_is_extended_and_capped_by_recent_acceptance(misses, spine):
    # A chain of 20 gives c = 0.9 and 96 nodes. Each miss takes the average of 0.5 down by a factor of 0.7.
    drafter = drafter_for([*range(150), 0, 1, 2])
    for _ in range(misses):
        draft = drafter.propose(WHOLE)
        drafter.propose(Limits(0, 0))  # a draft that is dropped leaves no trace
        drafter.observe(draft, Verification(draft.tree, logits_of([row()] * len(draft.tree)), [0], [0]))
    tree = drafter.propose(WHOLE).tree
    assert spine_of(tree) == list(range(3, 3 + spine))
    assert len(tree) == 96


def test_consensus_gives_the_largest_tree():
    tree = drafter_for([*range(150), 199, *range(150), 198, *range(5)]).propose(WHOLE).tree
    assert tree.tokens == list(range(4, 105))
    assert tree.parents == list(range(-1, 100))


def test_the_longest_order_and_its_earliest_occurrence_decide():
    text = [3, 4, 5, 60, 1, 2, 3, 4, 5, 70, 1, 2, 3, 4, 5, 80, 1, 2, 3, 4, 5]
    assert drafter_for(text).propose(WHOLE).tree.tokens[1] == 70


def test_an_unknown_token_gives_a_plain_step():
    assert len(drafter_for([1, 2, 3, 4]).propose(WHOLE).tree) == 1


def test_the_pair_overrules_the_single_token_and_low_scores_are_dropped():
    rows = [row([10]), row([11, 12, 13], slope=3), row([14]), row([15]), row([16])]
    # The second row scores 0.95, 0.047 and 0.002. The fourth has overwritten it under the single token.
    assert drafter_for([1, 2, 3, 2, 1, 2], rows).propose(WHOLE).tree.tokens == [2, 11, 12]
    assert drafter_for([1, 2, 3, 2, 4, 2], rows).propose(WHOLE).tree.tokens == [2, 15]


def test_rejected_rows_are_recycled_and_the_root_writes_no_pair():
    drafter = drafter_for([1, 2, 1, 2], [row([5]), row([6]), row([7])])
    tree = Tree.root(2)
    tree.add(0, 30, 0)
    drafter.observe(Draft(tree), Verification(tree, logits_of([row([8]), row([31])]), [0], [30]))
    assert drafter.propose(WHOLE).tree.tokens == [2, 6]  # the prompt's pair still stands
    drafter.extend([30])
    assert drafter.propose(WHOLE).tree.tokens == [30, 31]


def test_a_plain_step_writes_its_pair():
    drafter = drafter_for([1, 2])
    for written, successor in [(2, 8), (1, 9), (2, 10)]:  # after (1, 2), then after (2, 2), then after (2, 1)
        draft = drafter.propose(WHOLE)
        drafter.observe(draft, Verification(draft.tree.prefix(1), logits_of([row([successor])]), [0], [written]))
        drafter.extend([written])
    assert drafter.propose(WHOLE).tree.tokens == [2, 8]


def test_branches_stop_at_depth_six():
    assert drafter_for([7, 8, 7], [row([8]), row([7])]).propose(WHOLE).tree.tokens == [7, 8, 7, 8, 7, 8, 7]


@pytest.mark.parametrize("nodes", [0, 1, 5, 40])
def test_a_budget_caps_the_tree(nodes):
    assert len(drafter_for([*range(150), 0, 1, 2]).propose(Limits(nodes, 127)).tree) == nodes + 1


def test_a_request_is_drafted_alike_whatever_came_before(storyteller, stories):
    cold = storyteller.generate(stories[0]["prompt"], tree="goose")
    again = storyteller.generate(stories[0]["prompt"], tree="goose")
    storyteller.generate(stories[1]["prompt"], tree="goose")
    storyteller.generate(stories[0]["prompt"], tree="off")
    later = storyteller.generate(stories[0]["prompt"], tree="goose")
    assert again.cached_tokens == cold.prompt_tokens - 1
    assert cold.accepted == again.accepted == later.accepted
    assert cold.tree_sizes == again.tree_sizes == later.tree_sizes
