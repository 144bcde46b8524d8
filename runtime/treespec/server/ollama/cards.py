"""Describing models as `/api/tags`, `/api/ps` and `/api/show` do."""

from pydantic import AliasChoices, Field

from treespec.core.options import GPU_BACKENDS
from treespec.server.models import ModelCard
from treespec.server.ollama.responder import timestamp
from treespec.server.responder import Json
from treespec.server.translation import Body

# The release of Ollama whose protocol the routes follow. Clients refuse a server that names one that is too old.
OLLAMA_VERSION = "0.33.0"

_NEVER = 9_000_000_000  # in the year 2255. Ollama too names a distant time for a model that stays loaded


class ShowRequest(Body):
    model: str = Field(validation_alias=AliasChoices("model", "name"))


def listed(card: ModelCard) -> Json:
    return _summary(card) | {"modified_at": timestamp(card.created)}


def running(card: ModelCard) -> Json:
    """Describe a model that is loaded."""
    is_on_gpu = card.engine is not None and card.engine.backend_name in GPU_BACKENDS
    expires_at = timestamp(min(card.expires_at or _NEVER, _NEVER))
    return _summary(card) | {
        "expires_at": expires_at,
        "size_vram": card.size * is_on_gpu,
        "context_length": card.context,
    }


def shown(card: ModelCard) -> Json:
    family = card.family or "unknown"
    return {
        "modified_at": timestamp(card.created),
        "template": card.chat_template or "",
        **({"system": card.system} if card.system else {}),
        "details": _details(card),
        "model_info": {
            "general.architecture": family,
            "general.basename": card.name,
            "general.parameter_count": card.parameters,
            f"{family}.context_length": card.context,
        },
        # Tools are described in the system prompt for a template that knows none, so every model takes them.
        "capabilities": ["completion", "tools", *["thinking"] * card.can_think],
    }


def _summary(card: ModelCard) -> Json:
    return {"name": card.name, "model": card.name, "size": card.size, "digest": card.digest, "details": _details(card)}


def _details(card: ModelCard) -> Json:
    count = card.parameters
    return {
        "parent_model": "",
        "format": "treespec",
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": card.precision,
    }
