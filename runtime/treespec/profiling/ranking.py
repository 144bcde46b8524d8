"""Comparing backends by the profiles that `treespec profile` has measured."""

from collections.abc import Iterable
from dataclasses import dataclass

from treespec.profiling.profile import MIN_PROFILE_CONTEXT, Profile, ProfileKey, find_profile
from treespec.utils.paths import home

_TYPICAL_ROWS = 32  # of a tree on a GPU


@dataclass(frozen=True)
class Ranking:
    """What the same pass costs on each backend."""

    rows: int
    context: int
    milliseconds: dict[str, float]  # by backend, the fastest first

    @classmethod
    def of(cls, profiles: Iterable[Profile]) -> "Ranking":
        """The pass is a typical one, or else the largest that every table covers, so that no figure is extrapolated."""
        profiles = list(profiles)
        rows = min(_TYPICAL_ROWS, *(profile.rows[-1] for profile in profiles))
        context = min(MIN_PROFILE_CONTEXT, *(profile.contexts[-1] for profile in profiles))
        times = {profile.setup.backend: 1000 * float(profile.seconds(context)[rows - 1]) for profile in profiles}
        return cls(rows, context, dict(sorted(times.items(), key=lambda entry: entry[1])))

    @property
    def fastest(self) -> str:
        return next(iter(self.milliseconds))

    def __str__(self) -> str:
        times = ", ".join(f"{time:.2f} ms with {backend}" for backend, time in self.milliseconds.items())
        return f"a pass of {self.rows} rows after {self.context} tokens takes {times}"


def find_ranking(setups: Iterable[ProfileKey], capacity: int) -> Ranking | None:
    """Rank those of the setups that the user has timed, if there are at least two.

    The quick profile of a first run does not count. A backend may have got it only because the card was too busy for
    another one, and then its figures are too high as well.
    """
    found = (find_profile(setup, capacity, home() / "profiles", requested_only=True) for setup in setups)
    profiles = [profile for profile in found if profile]
    return Ranking.of(profiles) if len(profiles) > 1 else None
