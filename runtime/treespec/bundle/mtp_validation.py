"""Checking that a manifest's MTP head, of any family, agrees with its tensors and with the target model."""

from treespec.bundle.schema import DRAFT_TOKEN_IDS, DRAFTER, Manifest, MtpHead


def check_mtp_head(head: MtpHead, manifest: Manifest) -> None:
    """Raise a ValueError that names what is wrong. The head's layers must already agree with its own shape."""
    dims, own, tensors = manifest.shape, head.shape, manifest.tensors
    is_eagle3, is_assistant = head.family == "eagle3", head.family == "assistant"
    embedding = tensors.get(head.embedding or manifest.embedding)
    centroids = tensors.get(f"{DRAFTER}centroids")
    clusters = centroids.shape[0] if centroids else 0
    valid = {
        "shape": (is_assistant or own.layers == 1)
        and (own.vocab <= dims.vocab if is_eagle3 else own.vocab == dims.vocab)
        and (head.family != "mtp" or own.hidden == dims.hidden)
        and not own.per_layer_width,
        "layers": _fit_target(head, manifest),
        "source": (head.source is None) == (head.family == "mtp"),
        "taps": bool(head.taps) == is_eagle3
        and head.taps == sorted(set(head.taps))
        and all(-1 <= tap < dims.layers for tap in head.taps),
        "embedding": head.embedding in (None, f"{DRAFTER}embedding" if is_eagle3 else None)
        and embedding is not None
        and embedding.shape == [dims.vocab, manifest.mtp_hidden]
        and embedding.encoding not in ("int4", "mxfp4"),
        "head": head.head == f"{DRAFTER}head" or (head.head == "head" and DRAFT_TOKEN_IDS not in tensors),
        "top_clusters": is_assistant and 0 < head.top_clusters <= clusters and own.vocab % clusters == 0
        if centroids
        else head.top_clusters == 0,
    }
    if name := next((name for name, is_valid in valid.items() if not is_valid), None):
        raise ValueError(f"mtp.{name} does not fit the model")
    for name, shape in _list_shapes(head, manifest, clusters).items():
        if name not in tensors or tensors[name].shape != shape:
            raise ValueError(f"{name} does not fit mtp")
        if (len(shape) == 1 or tensors[name] is centroids) and tensors[name].encoding != "fp32":
            raise ValueError(f"{name} is not fp32")
    if tensors[head.head].minima_offset is not None:
        raise ValueError("the head of mtp cannot have minima")


def _fit_target(head: MtpHead, manifest: Manifest) -> bool:
    """Tell whether each layer has a KV cache of its own, or else, in an assistant, reads a matching one."""
    targets = [layer.attention for layer in manifest.layers or ()]
    for spec in (layer.attention for layer in head.layers):
        if not spec or not spec.committed_only == (spec.kv_source is not None) == (head.family == "assistant"):
            return False
        if spec.heads % spec.kv_heads or (spec.window and head.family == "mtp"):
            return False
        if spec.kv_source is not None:
            source = targets[spec.kv_source] if 0 <= spec.kv_source < len(targets) else None
            if not source or source.kv_source is not None:
                return False
            if (source.kv_heads, source.head_dim, source.window) != (spec.kv_heads, spec.head_dim, spec.window):
                return False
    return bool(targets)


def _list_shapes(head: MtpHead, manifest: Manifest, clusters: int) -> dict[str, list[int]]:
    """Return the shapes of the head's tensors outside its layers, and of the layer's that reads two vectors."""
    hidden, outer, rows, taps = head.shape.hidden, manifest.shape.hidden, head.shape.vocab, len(head.taps)
    shapes = {"fuse": [hidden, (taps or 2) * outer], "final_norm": [hidden]}
    if head.family == "assistant":
        shapes |= {"post_projection": [outer, hidden]} | ({"centroids": [clusters, hidden]} if clusters else {})
    else:
        shapes["hidden_norm"] = [hidden]
    if head.family == "mtp":
        shapes["embedding_norm"] = [hidden]
    if head.family == "eagle3":
        queries, keys = (heads * head.shape.head_dim for heads in (head.shape.heads, head.shape.kv_heads))
        shapes |= {"layers.0.qkv": [queries + 2 * keys, 2 * hidden], "layers.0.kv": [2 * keys, 2 * hidden]}
    if f"{DRAFTER}taps_norm" in manifest.tensors:
        shapes["taps_norm"] = [taps * outer]
    if any(name.startswith(f"{DRAFTER}tap_norm.") for name in manifest.tensors):
        shapes |= {f"tap_norm.{index}": [outer] for index in range(taps)}
    if clusters or rows < manifest.shape.vocab or DRAFT_TOKEN_IDS in manifest.tensors:
        shapes["token_ids"] = [rows]
    return {DRAFTER + name: shape for name, shape in shapes.items()} | {head.head: [rows, hidden]}
