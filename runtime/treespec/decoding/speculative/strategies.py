"""What each `--tree` rule means: a drafter, and a budget that cuts its trees."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from treespec.backends.kv_cache import KVCache
from treespec.core.options import MAX_BUDGET
from treespec.decoding.speculative.budget import AdaptiveBudget, BastionBudget, Budget, FixedBudget
from treespec.drafters.base import Drafter, DraftPrompt, NoDrafter
from treespec.drafters.goose import GooseDrafter, GooseHistory
from treespec.drafters.neural.base import NeuralDraftModel
from treespec.drafters.neural.merged import MergedDrafter, MergeHistory
from treespec.drafters.neural.rules import RULES, RuleDrafter
from treespec.drafters.ngram.auto import AutoDrafter, NgramTables
from treespec.drafters.ngram.native import load_library
from treespec.drafters.ngram.prompt_lookup import PromptLookupDrafter
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.profiling.profile import Profile
from treespec.profiling.source import GetProfile
from treespec.utils.progress import Progress


@dataclass(frozen=True)
class Strategy:
    """How one sequence drafts."""

    drafter: Drafter
    budget: Budget
    nodes: int  # the most that a tree may hold besides its root
    branches: bool = True  # False asks for chains


class Strategies:
    """Makes each sequence's `Strategy`, and holds what the drafters and budgets learn from one request to the next."""

    def __init__(
        self,
        warm_table: WarmTable,
        get_profile: GetProfile,
        neural: NeuralDraftModel | None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`get_profile` may have to measure the device, so it is called only once a rule needs the profile."""
        self._get_profile, self._neural = get_profile, neural
        self._ngram_tables = NgramTables(library, warm_table) if (library := load_library()) else None
        self._merge_history = MergeHistory(neural.depth if neural else 0, clock)
        self._goose_history = GooseHistory()
        self._budgets: dict[Callable[[Profile], Budget], Budget] = {}

    def choose(
        self, rule: str, budget: int | None, cache: KVCache, progress: Progress, prompt: DraftPrompt | None = None
    ) -> Strategy:
        """Make the strategy for a request's `tree` and `budget` options. `cache` is its target model's."""
        nodes = MAX_BUDGET if budget is None else budget
        if rule == "off" or nodes == 0:
            return Strategy(NoDrafter(), FixedBudget(), 0)
        if rule == "goose":
            return Strategy(GooseDrafter(self._goose_history), self._shared_budget(FixedBudget), nodes)
        if self._neural and rule in RULES:
            is_sized = rule == "bastion"
            sizes = self._shared_budget(BastionBudget, progress) if is_sized else self._shared_budget(FixedBudget)
            return Strategy(
                RuleDrafter(self._neural.new_drafter(cache, prompt), RULES[rule]), sizes, budget or RULES[rule].nodes
            )
        # This is `auto`. Without a neural drafter, its drafter also serves `chain` and `bastion`.
        is_fixed = budget is not None and rule != "bastion"
        sizes = self._shared_budget(FixedBudget) if is_fixed else self._shared_budget(AdaptiveBudget, progress)
        return Strategy(self._new_auto_drafter(cache, prompt), sizes, nodes, branches=rule != "chain")

    def _new_auto_drafter(self, cache: KVCache, prompt: DraftPrompt | None) -> Drafter:
        neural = self._neural.new_drafter(cache, prompt) if self._neural else None
        if self._ngram_tables is None:  # the C++ could not be compiled
            return RuleDrafter(neural, RULES["bastion"]) if neural else PromptLookupDrafter()
        ngram = AutoDrafter(self._ngram_tables)
        return MergedDrafter(ngram, neural, self._merge_history) if neural else ngram

    def _shared_budget(self, kind: Callable[[Profile], Budget], progress: Progress | None = None) -> Budget:
        """Return the one budget of a kind. Without `progress` no profile is measured, so there may be none to use."""
        if kind not in self._budgets and (profile := self._get_profile(progress)):
            self._budgets[kind] = kind(profile)
        return self._budgets.get(kind) or FixedBudget()
