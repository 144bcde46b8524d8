"""Folders laid out as Ollama and LM Studio lay out theirs."""

import hashlib
import json

LAYER = "application/vnd.ollama.image."
LIBRARY = "registry.ollama.ai/library"


def add_blob(store, content):
    """Store a blob, and return the fields by which a manifest refers to it."""
    digest = hashlib.sha256(content).hexdigest()
    put(store / "blobs" / f"sha256-{digest}", content)
    return {"digest": f"sha256:{digest}", "size": len(content)}


def add_to_ollama(store, path, config=None, **layers):
    """Store a model as HOST/NAMESPACE/MODEL/TAG, with these contents for its layers. Return its manifest's path."""
    config = add_blob(store, json.dumps(config or {"model_format": "gguf"}).encode())
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": {"mediaType": "application/vnd.docker.container.image.v1+json", **config},
        "layers": [{"mediaType": LAYER + kind, **add_blob(store, data)} for kind, data in layers.items()] or None,
    }
    return put(store / "manifests" / path, json.dumps(manifest).encode())


def put(path, content=b"GGUF"):
    """Write a file. The default content is enough for a GGUF file that is only named, and never imported."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def snapshot(folder):
    """Return what any write, rename or removal in a folder would change."""
    return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in (folder, *folder.rglob("*"))}
