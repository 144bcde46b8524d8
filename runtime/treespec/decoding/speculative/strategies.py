"""What each `--tree` rule means: a drafter and a budget. They live as long as the model and keep what they learn."""

import time
from collections.abc import Callable
from functools import cached_property

from treespec.core.options import MAX_BUDGET
from treespec.decoding.speculative.budget import BastionBudget, CalibratedBudget, WholeDraft
from treespec.decoding.speculative.sequence import Strategy
from treespec.drafters.base import Drafter, NoDrafter
from treespec.drafters.goose import GooseDrafter
from treespec.drafters.neural.block_draft_model import NeuralDrafter
from treespec.drafters.neural.merged import MergedDrafter
from treespec.drafters.neural.rules import RULES, RuleDrafter
from treespec.drafters.ngram.auto import AutoDrafter
from treespec.drafters.ngram.native import NativeAutoDrafter, load_library
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.profiling.profile import Profile


class Strategies:
    def __init__(
        self,
        warm_table: WarmTable,
        profile: Callable[[], Profile],
        network: NeuralDrafter | None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`profile` is called only for a rule that needs one, since it may have to measure."""
        library = load_library()
        auto = NativeAutoDrafter(library, warm_table) if library else AutoDrafter(warm_table, warm_table.calibration())
        self._auto: Drafter = MergedDrafter(auto, network, clock) if network else auto
        self._goose = GooseDrafter()
        self._profile, self._network = profile, network

    @cached_property
    def _calibrated(self) -> CalibratedBudget:
        return CalibratedBudget(self._profile())

    @cached_property
    def _bastion(self) -> BastionBudget:
        return BastionBudget(self._profile())

    def choose(self, rule: str, budget: int | None) -> Strategy:
        nodes = MAX_BUDGET if budget is None else budget
        if rule == "off" or nodes == 0:
            return Strategy(NoDrafter(), WholeDraft(), 0)
        if rule == "goose":
            return Strategy(self._goose, WholeDraft(), nodes)
        if self._network and rule in RULES:
            sizes = self._bastion if rule == "bastion" else WholeDraft()
            return Strategy(RuleDrafter(self._network, RULES[rule]), sizes, budget or RULES[rule].nodes)
        is_fixed = budget is not None and rule != "bastion"
        return Strategy(self._auto, WholeDraft() if is_fixed else self._calibrated, nodes, branches=rule != "chain")
