"""What a diffusion model adds to a stream: its provisional text, and its passes."""

import logging
from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import replace
from itertools import groupby

from tokenizers import Tokenizer

from treespec.core.outputs import MASK, Event
from treespec.decoding.diffusion.sequence import DiffusionRequest
from treespec.text.detokenizer import OutputProcessor

logger = logging.getLogger(__name__)


def with_provisional_text(
    events: Generator[Event, None, None],
    request: DiffusionRequest,
    tokenizer: Tokenizer,
    mask: int,
    end_ids: Collection[int],
    writer: OutputProcessor,
) -> Generator[Event, None, None]:
    def text_of(tokens: list[int]) -> str:
        runs = groupby((token for token in tokens if token not in end_ids), key=mask.__eq__)
        return "".join(MASK * len(list(run)) if are_masks else tokenizer.decode(list(run)) for are_masks, run in runs)

    with closing(events):
        for event in events:
            draft = None if request.draft is None else text_of(request.draft)
            if event.reply is None:
                yield replace(event, provisional=writer.held + text_of(request.provisional), draft=draft)
            else:
                if draft and len(event.reply.token_ids) == 1 and event.reply.token_ids[0] in end_ids:
                    logger.warning("Refinement erased the whole draft. A smaller --max-tokens, or none, may help.")
                reply = replace(event.reply, accepted=[], tree_sizes=[], draft=draft)
                reply = replace(reply, passes=request.passes, draft_passes=request.draft_passes)
                yield replace(event, reply=reply, draft=draft)
