"""Getting a loaded model its latency profile, without `treespec profile`."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from treespec.backends.base import Backend
from treespec.core.layers import LayerSpec
from treespec.errors import TreespecError
from treespec.profiling.profile import Profile, ProfileKey, find_profile, needs_measuring
from treespec.profiling.quick import measure_quick_profile
from treespec.utils.paths import home
from treespec.utils.progress import Progress

# Given a `Progress`, this measures a profile if it must. Given None, it returns only one that is at hand.
GetProfile = Callable[[Progress | None], Profile | None]

# A profile that was measured under load expires. Each further one in a row lasts longer, so that a machine which is
# always busy seldom pays for a measurement.
_LIFETIMES_S = (300, 3600, 6 * 3600, 24 * 3600, 7 * 24 * 3600)

logger = logging.getLogger(__name__)


class ProfileSource:
    """Finds the latency profile of a model on its device, or measures one the first time that it is needed."""

    def __init__(self, backend: Backend, key: ProfileKey, model_name: str, layers: Sequence[LayerSpec] = ()) -> None:
        """With the model's `layers`, costs beyond the profile's contexts grow only in those that attend so far."""
        self._backend, self._key, self._model_name = backend, key, model_name
        self._attention = [layer.attention for layer in layers if layer.attention]
        self._profile: Profile | None = None

    def __call__(self, progress: Progress | None) -> Profile | None:
        if self._profile is None:
            if not needs_measuring(self._stored, self._backend.capacity):
                self._profile = self._stored
            elif progress:
                self._profile = self._measure(progress)
            if self._profile and (window := max((each.window for each in self._attention), default=0)):
                capacity = self._backend.capacity
                self._profile = self._profile.extended([min(window, capacity), capacity], self._count_attended)
        return self._profile

    def _count_attended(self, context: int) -> int:
        """Count the numbers in the keys that one token's queries are multiplied by."""
        return sum(each.heads * each.head_dim * min(each.window or context, context) for each in self._attention)

    @cached_property
    def _stored(self) -> Profile | None:
        return find_profile(self._key, self._backend.capacity, home() / "profiles")

    def _measure(self, progress: Progress) -> Profile:
        profile = measure_quick_profile(self._backend, self._key, self._model_name, progress)
        if profile.under_load:
            earlier = self._stored.under_load if self._stored else 0
            if self._stored and earlier:  # the faster table was disturbed less
                profile = min(profile, self._stored, key=lambda each: each.seconds(0)[:16].sum())
            lifetime_s = _LIFETIMES_S[min(earlier, len(_LIFETIMES_S) - 1)]
            profile = replace(profile, under_load=earlier + 1, expires=int(time.time()) + lifetime_s)
        try:
            profile.save(home() / "profiles")
        except TreespecError as error:
            logger.warning("The next run will have to measure again. %s", error)
        return profile
