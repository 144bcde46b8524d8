"""Reading the models that Ollama has stored. Nothing here writes.

In a store, manifests/HOST/NAMESPACE/MODEL/TAG is JSON that lists a model's layers, and blobs/sha256-HEX is a layer.
"""

import difflib
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treespec.bundle.gguf_files import is_gguf
from treespec.errors import TreespecError
from treespec.utils.files import read_json_object, read_text

OLLAMA = "ollama:"

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # in the home of the user that the Linux service runs as
_DEFAULT_HOST, _DEFAULT_NAMESPACE, _DEFAULT_TAG = "registry.ollama.ai", "library", "latest"
_NAME = re.compile(
    r"(?:(?:(?:https?://)?(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?",
    re.ASCII,
)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."
_REFUSED_LAYERS = {
    "adapter": "has a LoRA adapter in GGUF, which treespec does not merge. Pass the LoRA's folder from PEFT",
    "tensor": "is stored tensor by tensor, for Ollama's MLX engine. Pull a tag that is in GGUF",
}
_MOST_NAMES = 20  # in a message


@dataclass(frozen=True)
class OllamaModel:
    """A model in Ollama's store. As a string, it is the name that a bundle records."""

    name: str  # like ollama:qwen3:4b
    path: Path  # of the GGUF file, which has no suffix
    params: dict[str, Any]  # the Modelfile's PARAMETERs, under Ollama's names. The values are not checked
    system: str | None  # the Modelfile's SYSTEM

    def __str__(self) -> str:
        return self.name


def is_ollama_name(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(OLLAMA)


def normalize_name(name: str) -> str | None:
    """Return a name that begins with `ollama:` as `ollama list` spells it, or None if Ollama would not accept it."""
    if not (parts := _NAME.fullmatch(name[len(OLLAMA) :])):
        return None
    host, namespace = parts["host"] or _DEFAULT_HOST, parts["namespace"] or _DEFAULT_NAMESPACE
    owner = [host, namespace]
    if host.lower() == _DEFAULT_HOST:
        owner = [] if namespace.lower() == _DEFAULT_NAMESPACE else [namespace]
    return f"{OLLAMA}{'/'.join([*owner, parts['model']])}:{parts['tag'] or _DEFAULT_TAG}"


def store_folders() -> list[Path]:
    """Return the folders where a store may be, in order of precedence."""
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):  # Ollama drops such quotes too
        return [Path(os.path.expanduser(chosen))]  # noqa: PTH111 (the method raises for an unknown user)
    own = Path(os.path.expanduser("~"), ".ollama", "models")  # noqa: PTH111
    return [own, _SERVICE_STORE] if sys.platform == "linux" else [own]


def list_manifests(unreadable: list[str] | None = None) -> dict[str, Path]:
    """Return the manifest of each stored model, by name. Folders that cannot be read are added to `unreadable`."""
    manifests: dict[str, Path] = {}
    for store in store_folders():
        paths = [store / "manifests"]
        for _ in ("host", "namespace", "model", "tag"):
            paths = [child for path in paths for child in _children(path, [] if unreadable is None else unreadable)]
        for path in filter(os.path.isfile, paths):
            if name := normalize_name(f"{OLLAMA}{'/'.join(path.parts[-4:-1])}:{path.name}"):
                manifests.setdefault(name, path)
    return manifests


def find_manifest(name: str) -> tuple[str, Path] | None:
    """Return a model's name as the store spells it, and its manifest. As in Ollama, case does not matter."""
    wanted, manifests = normalize_name(name) or "", list_manifests()
    matches = [wanted] if wanted in manifests else [each for each in manifests if each.lower() == wanted.lower()]
    return (matches[0], manifests[matches[0]]) if matches else None


def read_model(name: str, manifest: Path) -> OllamaModel:
    """Read a stored model's manifest and small layers. Raise if it is damaged, or is nothing that treespec can run."""
    remedy = f"`ollama pull {name.removeprefix(OLLAMA)}` gets it again."
    content = read_json_object(manifest, remedy)
    listed = content.get("layers") or []
    if "layers" not in content or not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise TreespecError(f"The manifest of {name}, {manifest}, has no list of layers. {remedy}")
    # Of two layers of one type, the last counts. Projectors, licences and templates, which are in Go, are not used.
    layers = {str(each.get("mediaType")).removeprefix(_LAYER): each for each in listed}

    def blob(layer: object) -> Path:
        return _find_blob(manifest, layer, f"{name} is damaged in Ollama's store", remedy)

    for kind in sorted(layers.keys() & _REFUSED_LAYERS):
        raise TreespecError(f"{name} {_REFUSED_LAYERS[kind]}.")
    if "model" not in layers:
        is_remote = False
        with suppress(TreespecError):
            is_remote = bool(read_json_object(blob(content.get("config")), "").get("remote_host"))
        if is_remote:
            raise TreespecError(f"{name} is a cloud model, so its weights are not on this machine. Pull a local tag.")
        raise TreespecError(f"The manifest of {name}, {manifest}, lists no weights. {remedy}")
    if not is_gguf(path := blob(layers["model"])):
        raise TreespecError(f"The weights of {name}, {path}, are not in GGUF. {remedy}")
    params = read_json_object(blob(layers["params"]), remedy) if "params" in layers else {}
    system = read_text(blob(layers["system"])) if "system" in layers else None
    return OllamaModel(name, path, params, system or None)


def explain_missing_model(name: str) -> str:
    """Return the message for a name that the store lacks, which says what it holds instead."""
    unreadable: list[str] = []
    stored, wanted = sorted(list_manifests(unreadable)), normalize_name(name)
    if wanted is None:
        problem = f"{name!r} is not the name of a model of Ollama's, like {OLLAMA}qwen3:4b."
    else:
        problem = f"Ollama's store has no {wanted.removeprefix(OLLAMA)}."
    if unreadable:
        return f"{problem} {unreadable[0]} cannot be read, though. Check its permissions, or set OLLAMA_MODELS."
    if not stored:
        folders = " or ".join(map(str, store_folders()))
        return f"{problem} There is no model in {folders}. If Ollama keeps them elsewhere, set OLLAMA_MODELS."
    model = (wanted or name).lower().rpartition(":")[0]
    if tags := [each for each in stored if each.lower().rpartition(":")[0] == model]:
        return f"{problem} Pass {' or '.join(tags[:_MOST_NAMES])}, or get that tag with `ollama pull`."
    closest = sorted(difflib.get_close_matches(wanted or name, stored, _MOST_NAMES, cutoff=0))
    more = ", and others that `treespec list` shows" * (len(stored) > len(closest))
    return f"{problem} It has {', '.join(closest)}{more}."


def _children(folder: Path, unreadable: list[str]) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except PermissionError:
        unreadable.append(str(folder))
    except OSError:  # it is missing, or is a stray file
        pass
    return []


def _find_blob(manifest: Path, layer: Any, problem: str, remedy: str) -> Path:
    """Return a layer's file, which is whole and can be read. Only a real digest becomes part of a path."""
    if not (digest := isinstance(layer, dict) and _DIGEST.fullmatch(str(layer.get("digest")))):
        raise TreespecError(f"{problem}: a layer of {manifest} has no SHA-256 digest. {remedy}")
    path = manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise TreespecError(f"{problem}: {path} is not a regular file. {remedy}")
        path.open("rb").close()
    except FileNotFoundError:
        state = "is only partly downloaded" if path.with_name(f"{path.name}-partial").exists() else "is missing"
        raise TreespecError(f"{problem}: {path} {state}. {remedy}") from None
    except OSError as error:
        raise TreespecError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    if isinstance(expected := layer.get("size"), int) and size < expected:
        raise TreespecError(f"{problem}: {path} has {size:,} of its {expected:,} bytes. Delete it. Then {remedy}")
    return path
