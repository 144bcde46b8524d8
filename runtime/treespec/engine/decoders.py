"""Making the decoder for a model whose backends have started."""

import logging
from contextlib import closing

from tokenizers import Tokenizer

from treespec.backends.base import Backend, BlockDraftingBackend, MtpBackend
from treespec.bundle.compatibility import find_different_token
from treespec.bundle.manifest import TOKENIZER, WARM_TABLE, Bundle
from treespec.core.beam_search import BeamSearchConfig
from treespec.decoding.base import Decoder
from treespec.decoding.diffusion.decoder import DiffusionDecoder
from treespec.decoding.speculative.decoder import SpeculativeDecoder
from treespec.drafters.neural.base import NeuralDraftModel
from treespec.drafters.neural.block_drafter import BlockDraftModel
from treespec.drafters.neural.cross_vocabulary import CrossVocabularyDraftModel
from treespec.drafters.neural.draft_model import DraftModel
from treespec.drafters.neural.mtp import MtpDraftModel
from treespec.drafters.ngram.native import load_library as load_drafter_library
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.errors import TreespecError
from treespec.profiling.profile import ProfileKey
from treespec.profiling.source import ProfileSource
from treespec.text.prompts import load_tokenizer
from treespec.text.vocabulary import Vocabulary
from treespec_cpu import load_library as load_operator_library

logger = logging.getLogger(__name__)


def open_decoder(
    bundles: list[Bundle], backends: list[Backend], key: ProfileKey, tokenizer: Tokenizer, threads: int, uses_mtp: bool
) -> Decoder:
    """Make the decoder for a model. Both lists hold the target's entry, and then any draft model's."""
    manifest, backend, draft_backend = bundles[0].manifest, backends[0], backends[1] if len(backends) > 1 else None
    _warn_if_not_compiled(backend)
    if manifest.diffusion:
        return DiffusionDecoder(backend, draft_backend, manifest.diffusion, tokenizer)
    neural: NeuralDraftModel | None = None
    if draft_backend:
        neural = _open_draft_model(bundles[1], draft_backend, tokenizer, manifest.text.token_count, backend.capacity)
    elif manifest.block_drafter:
        assert isinstance(backend, BlockDraftingBackend)
        neural = BlockDraftModel(backend, bundles[0], threads)
    elif uses_mtp:
        assert isinstance(backend, MtpBackend)
        neural = MtpDraftModel(backend, manifest.shape.vocab, manifest.text.token_count)
    if neural:  # its first forward pass is slow, and its throttle would hold that against it
        with closing(neural.new_drafter(backend.new_cache())) as warm_up:
            warm_up.begin([0])
            warm_up.predict([0], BeamSearchConfig(1, 1))
    try:
        warm_table = WarmTable.load(bundles[0].folder / WARM_TABLE, manifest.shape.vocab)
    except TreespecError as error:
        logger.warning("The warm table is not used, which only costs speed. %s", error)
        warm_table = WarmTable.empty()
    # Graphs of standard operators read a sliding layer's whole cache, so only with rings does its cost stop growing.
    layers = manifest.layers if manifest.layers and backend.new_cache().ring else ()
    return SpeculativeDecoder(backend, warm_table, ProfileSource(backend, key, manifest.source, layers), neural)


def _open_draft_model(
    bundle: Bundle, backend: Backend, target_tokenizer: Tokenizer, target_tokens: int, context: int
) -> NeuralDraftModel:
    text, tokenizer = bundle.manifest.text, load_tokenizer(bundle.folder / TOKENIZER)
    if find_different_token(target_tokenizer, tokenizer) is None:
        return DraftModel(backend, text.token_count, target_tokens)
    return CrossVocabularyDraftModel(backend, tokenizer, text, Vocabulary(target_tokenizer, target_tokens), context)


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
