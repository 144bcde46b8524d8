"""A bundle: the relocatable folder that export writes and the runtime loads. docs/bundle.md gives the format."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from treespec.core.layers import DecoderSpec, LayerSpec, invalid_field
from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.records import FileFormat, parse_record, read_versioned

FORMAT = FileFormat("treespec-bundle", 2, "a treespec manifest")  # version 2 adds the manifest's `requires`

# Raise this whenever a fix changes what an export writes. Cached bundles of an older revision are then exported again.
EXPORTER_REVISION = 1

# The features that a manifest may require.
GPU_KERNELS = "gpu-kernels"  # the bundle has programs for treespec's own GPU kernels
FEATURES = (GPU_KERNELS,)

MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"
TOKENIZER = "tokenizer.json"
WARM_TABLE = "warm-table.npz"
REFERENCE = "reference.npz"
CORRECTION = "correction.onnx"
NATIVE = "native"  # names the CPU graphs that use treespec's own operators
DRAFT_MODEL = "draft-model.bundle"  # the folder of an ordinary model that drafts

# The parts of a model that have a graph each. A part's name begins those of its tensors, caches and outputs.
TARGET, DRAFTER = "", "drafter."

Precision = Literal["int4", "int8", "fp16", "fp32"]
FloatType = Literal["fp16", "fp32"]

MAX_BLOCK_ROWS = 64
CORRECTION_TENSORS = {"none": (), "gru": ("gru_input", "gru_state", "mix", "readout"), "markov": ("markov", "readout")}

BYTES_PER_NUMBER = {"int4": 0.5, "int8": 1, "fp16": 2, "fp32": 4}

_EXPORT_AGAIN = "Copy the bundle again, or make a new one with treespec-export."


@dataclass(frozen=True)
class Experts:
    """The sizes of a mixture, which takes the place of the MLP."""

    layers: int  # that have one
    count: int
    chosen: int  # for each row
    width: int  # of an expert
    shared: int  # the width of the MLP that runs beside them, or 0


@dataclass(frozen=True)
class ModelDims:
    """The sizes that decide what a pass costs."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    experts: Experts | None = None

    def matrix_weights(self, rows: int | None = None) -> tuple[float, int]:
        """How many the layers hold, or a pass of that many `rows` is expected to read, and how many the head."""
        widths: float = self.layers * self.intermediate
        if experts := self.experts:
            unused = (1 - experts.chosen / experts.count) ** rows if rows else 0
            widths += experts.layers * (
                experts.count * (1 - unused) * experts.width + experts.shared - self.intermediate
            )
        attention = 2 * self.layers * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden * (attention + 3 * widths), self.vocab * self.hidden

    def matrices_size(self, precision: str, int8_bytes: int = 1, rows: int | None = None) -> float:
        """The same in bytes, about. The head and the values are at least int8."""
        widths = {**BYTES_PER_NUMBER, "int4": 0.5 + 2 / 64, "int8": int8_bytes}
        in_layers, in_head = self.matrix_weights(rows)
        in_values = self.layers * self.hidden * self.kv_heads * self.head_dim
        return (in_layers - in_values) * widths[precision] + (in_head + in_values) * max(widths[precision], int8_bytes)

    def counts(self) -> dict[str, int]:
        """Those that must be above zero."""
        experts = {f"experts.{name}": size for name, size in vars(self.experts).items()} if self.experts else {}
        return {
            name: size for name, size in (vars(self) | experts).items() if name not in ("experts", "experts.shared")
        }


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in the weights file. A quantised matrix is its integers times its float16 scales."""

    encoding: Precision
    shape: list[int]  # [outputs, inputs] for a matrix
    offset: int
    block: int | None = None  # inputs that share a scale
    scales_offset: int | None = None


@dataclass(frozen=True)
class StoredFile:
    size: int
    sha256: str
    sampled_sha256: str  # of 4 KB from each of 256 places, for a file too large to hash at every load


@dataclass(frozen=True)
class TextSettings:
    """What surrounds tokenizer.json in a checkpoint."""

    chat_template: str | None
    special_tokens: dict[str, str]  # the template's variables: bos_token and the like
    end_ids: list[int]
    token_count: int  # logits past this are padding, and are never chosen
    longest_token: int  # in characters


@dataclass(frozen=True)
class GpuGraphs:
    """Each GPU backend is a key of either `caches` or `refusals`."""

    caches: dict[str, FloatType]  # backends that have a graph, and the type of its attention and cache
    refusals: dict[str, str]  # why the others have none
    fp32_matrices: list[str]  # whose products would overflow fp16
    rounding: float  # how far fp16 rounding alone takes this model from the reference logits
    # The same for the int8 activations of treespec's own GPU kernels. None if the bundle has no programs for them.
    int8_rounding: float | None = None


@dataclass(frozen=True)
class BlockDrafter:
    """A network that guesses a block of tokens in one pass, from the target's hidden states."""

    source: str
    family: Literal["dflash", "domino", "dspark"]
    shape: ModelDims
    taps: list[int]  # the target's layers whose outputs it reads; -1 is the embeddings
    rows: int  # of a block: the newest token, then masks
    first_row: int  # the row that guesses the next token
    mask_token: int
    correction: Literal["none", "gru", "markov"]  # the head that makes a guess depend on the path to it
    plain_depths: int  # that the head leaves as they are
    embedding: str  # keys of the manifest's `tensors`, which are the target's own wherever they are equal
    head: str
    layers: list[LayerSpec] | None = None  # None in bundles of the first release

    @property
    def depth(self) -> int:
        return self.rows - self.first_row

    @property
    def correction_table(self) -> str:
        """In which the head looks a path's tokens up."""
        return self.embedding if self.correction == "gru" else f"{DRAFTER}markov"


@dataclass(frozen=True)
class Diffusion:
    """A model whose rows predict their own tokens, and see the whole of their block."""

    mask_token: int
    end_token: int  # that fills a canvas after the reply


@dataclass(frozen=True)
class Manifest:
    source: str
    precision: Precision
    shape: ModelDims
    max_context: int
    default_context: int
    window: int | None  # positions that a sliding layer sees, its own included
    text: TextSettings
    sampling: dict[str, int | float]  # the checkpoint's defaults
    embedding: str  # a key of `tensors`
    tensors: dict[str, StoredTensor]
    files: dict[str, StoredFile]
    gpu: GpuGraphs | None = None
    block_drafter: BlockDrafter | None = None
    native_matrices: list[str] | None = None  # that the NATIVE graphs take packed, if there are such graphs
    draft_model: str | None = None  # the source of the bundle in DRAFT_MODEL
    diffusion: Diffusion | None = None
    layers: list[LayerSpec] | None = None  # None in bundles of the first release, whose graphs alone hold these three
    embedding_scale: float = 1.0
    logit_softcap: float = 0.0  # the logits become softcap * tanh(logit / softcap); 0 is none
    requires: list[str] = field(default_factory=list)  # features that a release must know to read the bundle
    exporter_revision: int = 0  # the EXPORTER_REVISION that wrote the bundle; 0 in bundles of the first release
    hub_commits: dict[str, str] = field(default_factory=dict)  # by id, for the model and any drafter from the hub

    @property
    def parts(self) -> dict[str, ModelDims]:
        return {TARGET: self.shape} | ({DRAFTER: self.block_drafter.shape} if self.block_drafter else {})

    def decoder(self, part: str) -> DecoderSpec:
        """Gather what describes one part. The manifest must have `layers`."""
        drafter = self.block_drafter if part == DRAFTER else None
        layers, embedding_scale = (drafter.layers, 1.0) if drafter else (self.layers, self.embedding_scale)
        assert layers is not None
        return DecoderSpec(part, self.parts[part].hidden, layers, embedding_scale)

    def to_json(self) -> str:
        # The first release ignores `requires`, so only a higher version makes it refuse the bundle.
        version = FORMAT.version if self.requires else 1
        return json.dumps(FORMAT.header | {"format_version": version} | asdict(self), indent=1)


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        """Read the manifest and check the files against it."""
        bundle = cls(folder, _read_manifest(folder))
        gpu = bundle.manifest.gpu
        backends, for_gpu = (["cpu", *gpu.caches], [REFERENCE]) if gpu else (["cpu"], [])
        backends += [NATIVE] * (bundle.manifest.native_matrices is not None)
        graphs = [graph_file(backend, part) for backend in backends for part in bundle.manifest.parts]
        if (drafter := bundle.manifest.block_drafter) and drafter.correction != "none":
            graphs.append(CORRECTION)
        for name in sorted({WEIGHTS, TOKENIZER, WARM_TABLE, *graphs, *for_gpu, *bundle.manifest.files}):
            if problem := bundle._problem_with(name):
                raise TreespecError(f"The bundle {folder} is damaged: {name} {problem}. {_EXPORT_AGAIN}")
        if bundle.manifest.draft_model is not None:
            bundle.open_draft_model()
        return bundle

    def manifest_is_unchanged(self) -> bool:
        """Tell whether the manifest on disk is still the one that was opened. No other file is read.

        An export replaces a bundle's folder in one rename, and the manifest has the hash of every file. So if this
        holds after a load, everything that the load read came from one export.
        """
        try:
            return _read_manifest(self.folder) == self.manifest
        except TreespecError:
            return False

    def open_draft_model(self) -> "Bundle":
        if not (self.folder / DRAFT_MODEL / MANIFEST).is_file():
            raise TreespecError(f"The bundle {self.folder} is damaged: {DRAFT_MODEL} is missing. {_EXPORT_AGAIN}")
        return Bundle.open(self.folder / DRAFT_MODEL)

    def _problem_with(self, name: str) -> str | None:
        path, expected = self.folder / name, self.manifest.files.get(name)
        if expected is None or Path(name).name != name or not path.is_file():
            return "is missing"
        if (size := path.stat().st_size) != expected.size:
            return f"has {size:,} bytes instead of {expected.size:,}"
        try:
            changed = (
                sampled_hash(path) != expected.sampled_sha256 if name == WEIGHTS else describe_file(path) != expected
            )
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        return "is not the file that was exported" if changed else None


def graph_file(backend: str, part: str = TARGET) -> str:
    """Name the file of a part's pass. It is an ONNX graph, but for cuda-native a list of kernel launches."""
    return f"{part}{backend}.{'json' if backend == 'cuda-native' else 'onnx'}"


def describe_file(path: Path) -> StoredFile:
    with path.open("rb") as stream:
        return StoredFile(path.stat().st_size, hashlib.file_digest(stream, "sha256").hexdigest(), sampled_hash(path))


def sampled_hash(path: Path) -> str:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as stream:
        for place in range(256):
            stream.seek(max(size - 4096, 0) * place // 255)
            digest.update(stream.read(4096))
    return digest.hexdigest()


def read_raw_manifest(folder: Path) -> dict[str, Any]:
    """The manifest's JSON, once it is known to be ours, with a version and features that this release reads."""
    data = read_versioned(dict[str, Any], folder / MANIFEST, FORMAT, _EXPORT_AGAIN)
    required = data.get("requires")
    names = [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    if unknown := [name for name in names if name not in FEATURES]:
        raise NewerFormatError(
            f"The bundle {folder} requires {', '.join(map(repr, unknown))}, which this treespec does not have. "
            "Upgrade treespec, or export the model again into another folder."
        )
    return data


def _read_manifest(folder: Path) -> Manifest:
    try:
        manifest = parse_record(Manifest, read_raw_manifest(folder))
        _check_consistency(manifest)
    except ValueError as error:
        raise TreespecError(f"{folder / MANIFEST} is damaged: {error}. {_EXPORT_AGAIN}") from None
    return manifest


def _check_consistency(manifest: Manifest) -> None:
    shape, text, embedding = manifest.shape, manifest.text, manifest.tensors.get(manifest.embedding)
    counts = {**shape.counts(), "longest_token": text.longest_token, "token_count": text.token_count}
    counts |= {"max_context": manifest.max_context - 1, "default_context": manifest.default_context - 1}
    for name, count in {**counts, "window": 1 if manifest.window is None else manifest.window}.items():
        if count < 1:
            raise ValueError(f"{name} is too small")
    if not embedding or embedding.shape != [shape.vocab, shape.hidden] or embedding.encoding == "int4":
        raise ValueError("the embedding does not fit the shape")
    if manifest.diffusion and not all(0 <= token < text.token_count for token in vars(manifest.diffusion).values()):
        raise ValueError("a token of diffusion is out of range")
    if manifest.gpu and not 0 <= manifest.gpu.rounding < math.inf:
        raise ValueError("gpu.rounding is out of range")
    if manifest.gpu and not 0 <= (manifest.gpu.int8_rounding or 0) < math.inf:
        raise ValueError("gpu.int8_rounding is out of range")
    if not 0 < manifest.embedding_scale < math.inf:
        raise ValueError("embedding_scale is out of range")
    if not 0 <= manifest.logit_softcap < math.inf:
        raise ValueError("logit_softcap is out of range")
    if manifest.layers is not None:
        _check_layers("layers", manifest.layers, shape, manifest.window)
    for name in manifest.native_matrices or ():
        stored = manifest.tensors.get(name)
        if not stored or len(stored.shape) != 2 or min(*stored.shape, stored.block or 0, stored.scales_offset or 0) < 1:
            raise ValueError(f"{name} is no quantised matrix")
        if stored.block and (stored.block % 64 or stored.shape[1] % stored.block):
            raise ValueError(f"the block of {name} does not fit its shape")
    if manifest.block_drafter:
        _check_block_drafter(manifest.block_drafter, manifest)


def _check_block_drafter(drafter: BlockDrafter, manifest: Manifest) -> None:
    vocab, hidden = manifest.shape.vocab, manifest.shape.hidden
    if not 0 <= drafter.first_row < drafter.rows <= MAX_BLOCK_ROWS or min(drafter.shape.counts().values()) < 1:
        raise ValueError("the sizes of block_drafter are out of range")
    if not 0 <= drafter.mask_token < vocab:
        raise ValueError("block_drafter.mask_token is out of range")
    for name in (drafter.embedding, *(DRAFTER + name for name in CORRECTION_TENSORS[drafter.correction])):
        if name not in manifest.tensors or manifest.tensors[name].encoding == "int4":
            raise ValueError(f"the drafter has no usable {name}")
    if manifest.tensors[drafter.embedding].shape != [vocab, hidden]:
        raise ValueError("the drafter's embedding does not fit the shape")
    if (drafter.layers is None) != (manifest.layers is None):
        raise ValueError("layers and block_drafter.layers must both be present, or neither")
    if drafter.layers is not None:
        _check_layers("block_drafter.layers", drafter.layers, drafter.shape, window=None)


def _check_layers(key: str, layers: list[LayerSpec], shape: ModelDims, window: int | None) -> None:
    """Check each layer, and that it agrees with the shape and the window, by which caches and masks are made."""
    mixture = shape.experts
    if len(layers) != shape.layers or sum(bool(layer.experts) for layer in layers) != (
        mixture.layers if mixture else 0
    ):
        raise ValueError(f"{key} does not fit the shape")
    for index, layer in enumerate(layers):
        attention, experts = layer.attention, layer.experts
        sizes = [attention.heads, attention.kv_heads, attention.head_dim, layer.mlp.width if layer.mlp else 0]
        expected = [shape.heads, shape.kv_heads, shape.head_dim, shape.intermediate]
        if experts and mixture:
            sizes += [experts.count, experts.chosen, experts.width]
            expected[-1:] = [mixture.shared, mixture.count, mixture.chosen, mixture.width]
        if sizes != expected:
            raise ValueError(f"{key}[{index}] does not fit the shape")
        if name := invalid_field(layer):
            raise ValueError(f"{key}[{index}].{name} is out of range")
        if attention.window not in (0, window):
            raise ValueError(f"{key}[{index}].attention.window is not the model's window")
        if layer.norm_epsilon != layers[0].norm_epsilon:
            raise ValueError(f"{key}[{index}].norm_epsilon differs from the first layer's")
