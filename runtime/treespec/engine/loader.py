"""Loading a model: from its name to its bundle, and on to a backend and a decoder."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

from tokenizers import Tokenizer

from treespec.backends.base import Backend
from treespec.bundle.catalogue import default_thinking
from treespec.bundle.compatibility import require_same_tokens
from treespec.bundle.drafter_record import forget_failure
from treespec.bundle.manifest import MTP_DRAFTER, TOKENIZER, Bundle
from treespec.bundle.places import Name, is_bundle
from treespec.bundle.stored_models import suggest_stored_copy
from treespec.core.option_specs import check_number
from treespec.core.options import AUTO_DRAFTER, NO_DRAFTER
from treespec.decoding.base import Decoder
from treespec.engine.auto_drafter import DrafterChoice
from treespec.engine.backend_selection import MtpUse, Selection
from treespec.engine.caching import DEFAULT_PARALLEL, CacheSettings
from treespec.engine.decoders import open_decoder
from treespec.engine.models import Models, open_alone, open_models, without_block_drafter
from treespec.errors import TreespecError
from treespec.profiling.profile import ProfileKey
from treespec.sampling.grammar import Grammars
from treespec.text.prompts import PromptEncoder, load_tokenizer
from treespec.utils.cpu_info import MAX_THREADS, default_threads
from treespec.utils.progress import LOADING, Progress

logger = logging.getLogger(__name__)


def choose_threads(asked: int | None) -> int:
    return default_threads() if asked is None else int(check_number("threads", asked, int, 1, MAX_THREADS))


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
    draft_backend: Backend | None = None  # of a draft model. Any other drafter runs on the target's backend
    parallel: int = DEFAULT_PARALLEL

    @classmethod
    def open(
        cls,
        model: Name,
        backend: str,
        context: int | None,
        threads: int | None,
        progress: Progress,
        drafter: Name | None = None,
        parallel: int | None = None,
        cache_ram: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> "LoadedModel":
        """Load a model, exporting it first if need be. The arguments are those of `treespec.load`."""
        threads = None if threads is None else choose_threads(threads)
        selection, caching = Selection(backend), CacheSettings.of(parallel, cache_ram, cache_dir)
        start = partial(cls._start, selection=selection, threads=threads, caching=caching, progress=progress)
        suggest_stored_copy(model)
        if drafter == AUTO_DRAFTER and not is_bundle(model):
            return _start_with_auto_drafter(DrafterChoice(model, context, selection.support, backend, progress), start)
        if drafter == NO_DRAFTER:
            models = open_alone(model, context, progress, selection.wants_gpu)
            return start(models, uses_paired_drafter=False, mtp="unused")
        named = None if drafter == AUTO_DRAFTER else drafter
        models = open_models(model, context, progress, selection.wants_gpu, named)
        loaded = start(models, mtp="required" if named == MTP_DRAFTER else "optional")
        if named and loaded.drafter_name:
            forget_failure(loaded.bundle.manifest.source, loaded.drafter_name)
        return loaded

    @classmethod
    def _start(
        cls,
        models: Models,
        selection: Selection,
        threads: int | None,
        caching: CacheSettings,
        progress: Progress,
        uses_paired_drafter: bool = True,
        mtp: MtpUse = "optional",
        is_automatic: bool = False,
    ) -> "LoadedModel":
        """Start bundles that are open. `is_automatic` says that the user did not name the drafter.

        Without `uses_paired_drafter`, only a draft model or the model's own MTP head drafts.
        """
        progress(LOADING, 0, 2)
        (bundle, context), draft_bundle = models[0], models[1][0] if len(models) > 1 else None
        manifest, tokenizer = bundle.manifest, load_tokenizer(bundle.folder / TOKENIZER)
        if draft_bundle and manifest.diffusion:
            draft_tokenizer = load_tokenizer(draft_bundle.folder / TOKENIZER)
            require_same_tokens(tokenizer, draft_tokenizer, draft_bundle.manifest.source)
        block_drafter = manifest.block_drafter if uses_paired_drafter and not draft_bundle else None
        if not manifest.mtp or draft_bundle or (manifest.mtp.source and not uses_paired_drafter):
            mtp = "unused"
        name = draft_bundle.manifest.source if draft_bundle else block_drafter.source if block_drafter else None
        think = None
        if block_drafter and not (is_automatic or block_drafter.is_automatic):
            think = default_thinking(block_drafter.source)
        encoder = PromptEncoder(tokenizer, manifest.text, context, think)
        progress(LOADING, 1, 2)
        backends, key = selection.start(models, threads, progress, name is not None, mtp)
        uses_mtp = mtp != "unused" and not selection.has_dropped_mtp
        name = (manifest.paired_drafter or MTP_DRAFTER) if uses_mtp else name
        with ExitStack() as on_failure:
            for each in backends:
                on_failure.callback(each.close)
            bundles = [each if uses_paired_drafter else without_block_drafter(each) for each, _ in models]
            decoder = open_decoder(bundles, backends, key, tokenizer, choose_threads(threads), uses_mtp)
            caching.apply(decoder, bundles, key)
            for each_bundle, _ in models:
                if not each_bundle.is_unchanged():  # then some of what was read may be from the new files
                    raise TreespecError(
                        f"The bundle {each_bundle.folder} was replaced or changed while it was loading. Load it again."
                    )
            progress(LOADING, 2, 2)
            on_failure.pop_all()
        draft = backends[1] if backends[1:] else None
        return cls(bundle, backends[0], decoder, key, tokenizer, encoder, progress, name, draft, caching.parallel)

    @cached_property
    def grammars(self) -> Grammars:
        encoder = self.encoder
        return Grammars(
            self.tokenizer, self.bundle.manifest.text.token_count, encoder.chat_end_ids, encoder.thinking_tags
        )

    def reset(self) -> None:
        self.decoder.reset()
        for store in filter(None, (pool.store for pool in self.decoder.pools)):
            store.clear()

    def close(self) -> None:
        with ExitStack() as stack:
            for backend in filter(None, (self.backend, self.draft_backend)):
                stack.callback(backend.close)
            self.decoder.close()


def _start_with_auto_drafter(auto: DrafterChoice, start: Callable[..., LoadedModel]) -> LoadedModel:
    """Start a model with the catalogue's drafter, or alone if it does not start with it where it would without.

    Alone, it drafts with its own MTP head if it has one.
    """
    models, loaded = auto.open(), None
    if auto.chosen:
        try:
            loaded = start(models, is_automatic=True)
        except (TreespecError, MemoryError) as error:
            reason = str(error) or "There is not enough memory."
        if loaded and auto.gpu_backend not in (None, loaded.backend.name):
            loaded.close()
            loaded, reason = None, f"With it, the model did not start on the {auto.gpu_backend} backend."
        if loaded is None:
            loaded = start(auto.drop(reason), uses_paired_drafter=False)
            if auto.gpu_backend not in (None, loaded.backend.name):  # so the fault was not the drafter's
                return loaded
    loaded = loaded or start(models, uses_paired_drafter=False)
    if loaded.drafter_name is None:  # the start itself has left out a head, with a notice
        auto.chosen = None
    auto.finish()
    return loaded
