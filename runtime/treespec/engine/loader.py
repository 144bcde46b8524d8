"""Loading a model: from its name to its bundle, and on to a backend and a decoder."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from tokenizers import Tokenizer

from treespec.backends.base import Backend
from treespec.bundle.compatibility import require_same_kind, require_same_tokens
from treespec.bundle.manifest import TOKENIZER, Bundle
from treespec.bundle.resolve import Name, advise_new_export, is_bundle, open_bundle
from treespec.core.option_specs import check_number
from treespec.core.options import choose_context
from treespec.decoding.base import Decoder
from treespec.engine.backend_selection import Selection
from treespec.engine.decoders import open_decoder
from treespec.engine.skip_reasons import BundleWithCapacity
from treespec.errors import TreespecError
from treespec.profiling.profile import ProfileKey
from treespec.sampling.grammar import Grammars
from treespec.text.prompts import PromptEncoder, load_tokenizer
from treespec.utils.cpu_info import MAX_THREADS, default_threads
from treespec.utils.progress import LOADING, Progress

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
            decoder = open_decoder([each for each, _ in models], backends, key, tokenizer, threads)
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
