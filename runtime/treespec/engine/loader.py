"""Loading a model: from its name to its bundle, and on to a backend and a decoder."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property

from tokenizers import Tokenizer

from treespec.backends.base import Backend, BlockDraftingBackend
from treespec.bundle.compatibility import require_same_kind, require_same_tokens
from treespec.bundle.manifest import TOKENIZER, WARM_TABLE, Bundle
from treespec.bundle.resolve import Name, advise_new_export, is_bundle, open_bundle
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.option_specs import check_number
from treespec.core.options import choose_context
from treespec.decoding.base import Decoder
from treespec.decoding.diffusion.decoder import DiffusionDecoder
from treespec.decoding.speculative.decoder import SpeculativeDecoder
from treespec.drafters.neural.base import NeuralDraftModel
from treespec.drafters.neural.block_drafter import BlockDraftModel
from treespec.drafters.neural.draft_model import DraftModel
from treespec.drafters.ngram.native import load_library as load_drafter_library
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.engine.backend_selection import Selection
from treespec.engine.skip_reasons import BundleWithCapacity
from treespec.errors import TreespecError
from treespec.profiling.measure import measure_quick_profile
from treespec.profiling.profile import Profile, ProfileKey, find_profile, needs_measuring
from treespec.sampling.grammar import Grammars
from treespec.text.prompts import PromptEncoder, load_tokenizer
from treespec.utils.cpu_info import MAX_THREADS, default_threads
from treespec.utils.paths import home
from treespec.utils.progress import LOADING, Progress
from treespec_cpu import load_library as load_operator_library

logger = logging.getLogger(__name__)


def choose_threads(asked: int | None) -> int:
    return default_threads() if asked is None else int(check_number("threads", asked, int, 1, MAX_THREADS))


def open_models(
    model: Name, context: int | None, progress: Progress, for_gpu: bool, drafter: Name | None = None
) -> list[BundleWithCapacity]:
    """Open the model's bundle, and that of any draft model, each with its context. Checkpoints are exported first."""
    if context is not None:
        check_number("context", context, int, 2)  # before an export, which may take minutes
    is_separate = _has_own_bundle(model, drafter)
    bundle = open_bundle(model, progress, for_gpu, drafter)
    manifest = bundle.manifest
    context = choose_context(context, manifest.default_context, manifest.max_context)
    if for_gpu:
        advise_new_export(bundle, model, drafter)
    if drafter is not None and is_separate:
        draft_bundle = open_bundle(drafter, progress, for_gpu)
        require_same_kind(manifest, draft_bundle.manifest)
        if for_gpu:
            advise_new_export(draft_bundle, drafter, None)
    elif manifest.draft_model is not None:
        draft_bundle = bundle.open_draft_model()
    else:
        return [(bundle, context)]
    return [(bundle, context), (draft_bundle, min(context, draft_bundle.manifest.max_context))]


def _has_own_bundle(model: Name, drafter: Name | None) -> bool:
    """Tell whether the drafter has a bundle of its own, instead of being exported with the model."""
    return drafter is not None and (is_bundle(model) or is_bundle(drafter))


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


@dataclass
class LoadedModel:
    """A bundle that is ready to run: its backend, its decoder, and all that turns text into tokens."""

    bundle: Bundle
    backend: Backend
    decoder: Decoder
    profile_key: ProfileKey
    tokenizer: Tokenizer
    encoder: PromptEncoder
    progress: Progress
    drafter_name: str | None = None  # of its neural drafter
    draft_backend: Backend | None = None  # of a draft model. A block drafter runs on the target's backend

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
        """Load a model, exporting it first if need be. The arguments are those of `treespec.load`."""
        threads = choose_threads(threads)
        selection = Selection(backend)
        models = open_models(model, context, progress, selection.wants_gpu, drafter)
        progress(LOADING, 0, 2)
        (bundle, context), draft_bundle = models[0], models[1][0] if len(models) > 1 else None
        manifest, tokenizer = bundle.manifest, load_tokenizer(bundle.folder / TOKENIZER)
        if draft_bundle and _has_own_bundle(model, drafter):
            draft_tokenizer = load_tokenizer(draft_bundle.folder / TOKENIZER)
            require_same_tokens(tokenizer, draft_tokenizer, draft_bundle.manifest.source)
        block_drafter = None if draft_bundle else manifest.block_drafter
        # Block drafters are trained on replies without thinking, so with one, thinking is off by default.
        encoder = PromptEncoder(tokenizer, manifest.text, context, False if block_drafter else None)
        progress(LOADING, 1, 2)
        backends, key = selection.start(models, threads, progress)
        with ExitStack() as on_failure:
            for each in backends:
                on_failure.callback(each.close)
            decoder = _open_decoder([each for each, _ in models], backends, key, tokenizer, threads)
            for each_bundle, _ in models:
                if not each_bundle.is_unchanged():  # then some of what was read may be from the new files
                    raise TreespecError(
                        f"The bundle {each_bundle.folder} was replaced or changed while it was loading. Load it again."
                    )
            progress(LOADING, 2, 2)
            on_failure.pop_all()
        name = draft_bundle.manifest.source if draft_bundle else block_drafter.source if block_drafter else None
        return cls(bundle, backends[0], decoder, key, tokenizer, encoder, progress, name, *backends[1:])

    @cached_property
    def grammars(self) -> Grammars:
        encoder = self.encoder
        return Grammars(
            self.tokenizer, self.bundle.manifest.text.token_count, encoder.chat_end_ids, encoder.thinking_tags
        )

    def close(self) -> None:
        with ExitStack() as stack:
            for backend in filter(None, (self.backend, self.draft_backend)):
                stack.callback(backend.close)
            self.decoder.close()


def _open_decoder(
    bundles: list[Bundle], backends: list[Backend], key: ProfileKey, tokenizer: Tokenizer, threads: int
) -> Decoder:
    """Make the decoder for a model. Both lists hold the target's entry, and then any draft model's."""
    manifest, backend, draft_backend = bundles[0].manifest, backends[0], backends[1] if len(backends) > 1 else None
    _warn_if_not_compiled(backend)
    if manifest.diffusion:
        return DiffusionDecoder(backend, draft_backend, manifest.diffusion, tokenizer)
    neural: NeuralDraftModel | None = None
    if draft_backend:
        neural = DraftModel(draft_backend, bundles[1].manifest.text.token_count, manifest.text.token_count)
    elif manifest.block_drafter:
        assert isinstance(backend, BlockDraftingBackend)
        neural = BlockDraftModel(backend, bundles[0], threads)
    if neural:  # its first forward pass is slow, and its throttle would hold that against it
        with closing(neural.new_drafter(backend.new_cache())) as warm_up:
            warm_up.begin([0])
            warm_up.predict([0], BeamSearchConfig(1, 1))
    try:
        warm_table = WarmTable.load(bundles[0].folder / WARM_TABLE, manifest.shape.vocab)
    except TreespecError as error:
        logger.warning("The warm table is not used, which only costs speed. %s", error)
        warm_table = WarmTable.empty()
    return SpeculativeDecoder(backend, warm_table, ProfileSource(backend, key, manifest.source), neural)


def _warn_if_not_compiled(backend: Backend) -> None:
    slower = []
    if load_drafter_library() is None:
        slower.append("`--tree auto` uses a simpler drafter, whose tokens are accepted less often")
    if backend.name == "cpu" and load_operator_library() is None:
        slower.append("the model runs on ONNX Runtime's slower operators")
    if slower:
        logger.warning(
            "treespec's C++ is not compiled, so %s. Installing treespec again retries.", ", and ".join(slower)
        )
