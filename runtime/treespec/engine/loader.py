"""Opening a model's bundle on a device."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from tokenizers import Tokenizer

from treespec.backends.base import Backend
from treespec.backends.kv_cache import KVCache
from treespec.bundle.compatibility import require_same_kind, require_same_tokens
from treespec.bundle.manifest import TOKENIZER, WARM_TABLE, Bundle
from treespec.bundle.resolve import Name, advise_new_export, is_bundle, open_bundle
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.options import check_number, choose_context
from treespec.decoding.diffusion.spans import SpanCache
from treespec.drafters.neural.block_draft_model import BlockDraftModel, NeuralDrafter
from treespec.drafters.neural.draft_model import DraftModel
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.engine.backend_selection import Selection
from treespec.engine.skip_reasons import Sized
from treespec.errors import TreespecError
from treespec.profiling.measure import measure_quick_profile
from treespec.profiling.profile import Profile, ProfileKey, find_profile, needs_measuring
from treespec.sampling.grammar import Grammars
from treespec.text.prompts import PromptEncoder, load_tokenizer
from treespec.utils.cpu_info import MAX_THREADS, default_threads
from treespec.utils.paths import home
from treespec.utils.progress import LOADING, Progress

logger = logging.getLogger(__name__)


def choose_threads(asked: int | None) -> int:
    return default_threads() if asked is None else int(check_number("threads", asked, int, 1, MAX_THREADS))


def open_models(
    model: Name, context: int | None, progress: Progress, for_gpu: bool, drafter: Name | None = None
) -> list[Sized]:
    """The model's bundle, and that of any small model that drafts for it. Checkpoints are exported first."""
    if context is not None:
        check_number("context", context, int, 2)  # before an export, which may take minutes
    apart = _drafts_apart(model, drafter)
    bundle = open_bundle(model, progress, for_gpu, drafter)
    manifest = bundle.manifest
    context = choose_context(context, manifest.default_context, manifest.max_context)
    if for_gpu:
        advise_new_export(bundle, model, drafter)
    if drafter is not None and apart:
        small = open_bundle(drafter, progress, for_gpu)
        require_same_kind(manifest, small.manifest)
        if for_gpu:
            advise_new_export(small, drafter, None)
    elif manifest.draft_model is not None:
        small = bundle.open_draft_model()
    else:
        return [(bundle, context)]
    return [(bundle, context), (small, min(context, small.manifest.max_context))]


def _drafts_apart(model: Name, drafter: Name | None) -> bool:
    """Whether the drafter has a bundle of its own, instead of being exported with the model."""
    return drafter is not None and (is_bundle(model) or is_bundle(drafter))


@dataclass
class LoadedModel:
    bundle: Bundle
    backend: Backend
    setup: ProfileKey
    tokenizer: Tokenizer
    encoder: PromptEncoder
    warm_table: WarmTable
    progress: Progress
    _profile: Profile | None = None
    network: NeuralDrafter | None = None
    drafter_name: str | None = None
    draft_backend: Backend | None = None  # that a small model drafts on

    @classmethod
    def open(
        cls,
        model: Name,
        backend: str,
        context: int | None,
        threads: int | None,
        progress: Progress,
        drafter: Name | None = None,
    ) -> "LoadedModel":
        threads = choose_threads(threads)
        selection = Selection(backend)
        models = open_models(model, context, progress, selection.wants_gpu, drafter)
        progress(LOADING, 0, 2)
        (bundle, context), small = models[0], models[-1][0]
        manifest, tokenizer = bundle.manifest, load_tokenizer(bundle.folder / TOKENIZER)
        if _drafts_apart(model, drafter):
            require_same_tokens(tokenizer, load_tokenizer(small.folder / TOKENIZER), small.manifest.source)
        # Block drafters are trained on replies without thinking.
        think = False if manifest.block_drafter and len(models) == 1 else None
        encoder = PromptEncoder(tokenizer, manifest.text, context, think)
        warm_table = WarmTable.load(bundle.folder / WARM_TABLE)
        progress(LOADING, 1, 2)
        backends, setup = selection.start(models, threads, progress)
        loaded = cls(bundle, backends[0], setup, tokenizer, encoder, warm_table, progress)
        if len(models) > 1:
            loaded.draft_backend, loaded.drafter_name = backends[1], small.manifest.source
            if not manifest.diffusion:
                loaded.network = DraftModel(backends[1], small.manifest.text.token_count, manifest.text.token_count)
        elif manifest.block_drafter:
            loaded.network = BlockDraftModel(backends[0], loaded.cache, bundle, threads)
            loaded.drafter_name = manifest.block_drafter.source
        try:
            for each, _ in models:
                if Bundle.open(each.folder) != each:  # some of the files may be the new export's
                    raise TreespecError(f"The bundle {each.folder} was replaced while it was loading. Load it again.")
            if loaded.network:  # a first guess is slow, and would count against the network
                loaded.network.guess([0], BeamSearchConfig(1, 1))
            progress(LOADING, 2, 2)
        except BaseException:
            loaded.close()
            raise
        return loaded

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.bundle.manifest.text)

    @cached_property
    def span_caches(self) -> list[SpanCache]:
        """A diffusion model's, and its drafter's."""
        return [SpanCache(backend) for backend in (self.backend, self.draft_backend) if backend]

    def forget(self) -> None:
        self.cache.truncate(0)
        for each in [self.network, *(self.span_caches if self.bundle.manifest.diffusion else ())]:
            if isinstance(each, DraftModel | SpanCache):
                each.cache.truncate(0)

    @cached_property
    def cache(self) -> KVCache:
        return self.backend.new_cache()

    def close(self) -> None:
        self.network = None
        with ExitStack() as backends:
            for backend in filter(None, (self.backend, self.draft_backend)):
                backends.callback(backend.close)

    def profile(self) -> Profile:
        """The profile for this device. If none is measured, measure a quick one, which empties the cache."""
        capacity = self.backend.capacity
        self._profile = self._profile or find_profile(self.setup, capacity, home() / "profiles")
        if self._profile is None or needs_measuring(self._profile, capacity):
            self._profile = measure_quick_profile(self.backend, self.setup, self.bundle.manifest.source, self.progress)
            try:
                self._profile.save(home() / "profiles")
            except TreespecError as error:
                logger.warning("The next run will have to measure again. %s", error)
        return self._profile
