"""Comparing backends by the profiles that `treespec profile` has measured."""

from collections.abc import Iterable
from dataclasses import dataclass

from treespec.profiling.profile import MIN_PROFILE_CONTEXT, Profile, ProfileKey, find_profile
from treespec.utils.paths import home

_TYPICAL_BATCH_SIZE = 32  # the tokens of a typical tree on a GPU


@dataclass(frozen=True)
class Ranking:
    """What the same forward pass costs on each backend."""

    batch_size: int
    context: int
    milliseconds: dict[str, float]  # by backend, the fastest first

    @classmethod
    def of(cls, profiles: Iterable[Profile]) -> "Ranking":
        """Compare the profiles on a typical pass, or else on the largest that every table covers."""
        profiles = list(profiles)
        batch_size = min(_TYPICAL_BATCH_SIZE, *(profile.rows[-1] for profile in profiles))
        context = min(MIN_PROFILE_CONTEXT, *(profile.contexts[-1] for profile in profiles))
        times = {profile.setup.backend: 1000 * float(profile.seconds(context)[batch_size - 1]) for profile in profiles}
        return cls(batch_size, context, dict(sorted(times.items(), key=lambda entry: entry[1])))

    @property
    def fastest(self) -> str:
        return next(iter(self.milliseconds))

    def __str__(self) -> str:
        times = ", ".join(f"{time:.2f} ms with {backend}" for backend, time in self.milliseconds.items())
        return f"a pass of {self.batch_size} tokens after {self.context} cached ones takes {times}"


def find_ranking(keys: Iterable[ProfileKey], capacity: int) -> Ranking | None:
    """Rank the backends that the user has timed with `treespec profile`, if there are at least two.

    The quick profile of a first run does not count. That backend may have been chosen only because the GPU was too busy
    for another one, and then its times are too high as well.
    """
    found = (find_profile(key, capacity, home() / "profiles", requested_only=True) for key in keys)
    profiles = [profile for profile in found if profile]
    return Ranking.of(profiles) if len(profiles) > 1 else None
