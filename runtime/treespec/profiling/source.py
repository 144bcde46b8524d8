"""Getting a loaded model its latency profile, without `treespec profile`."""

import logging

from treespec.backends.base import Backend
from treespec.errors import TreespecError
from treespec.profiling.measure import measure_quick_profile
from treespec.profiling.profile import Profile, ProfileKey, find_profile, needs_measuring
from treespec.utils.paths import home
from treespec.utils.progress import Progress

logger = logging.getLogger(__name__)


class ProfileSource:
    """Finds the latency profile of a model on its device, or measures one the first time that it is needed."""

    def __init__(self, backend: Backend, key: ProfileKey, model_name: str) -> None:
        self._backend, self._key, self._model_name = backend, key, model_name
        self._profile: Profile | None = None

    def __call__(self, progress: Progress) -> Profile:
        capacity, folder = self._backend.capacity, home() / "profiles"
        self._profile = self._profile or find_profile(self._key, capacity, folder)
        if self._profile is None or needs_measuring(self._profile, capacity):
            self._profile = measure_quick_profile(self._backend, self._key, self._model_name, progress)
            try:
                self._profile.save(folder)
            except TreespecError as error:
                logger.warning("The next run will have to measure again. %s", error)
        return self._profile
