"""The dataclasses of manifest.json. Their fields' names are its JSON keys, so none may be renamed."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

from treespec.bundle.hashing import StoredFile
from treespec.core.layers import DecoderSpec, LayerSpec
from treespec.utils.records import FileFormat

FORMAT = FileFormat("treespec-bundle", 2, "a treespec manifest")  # version 2 adds the manifest's `requires`

# Raise this whenever a fix changes what an export writes. Cached bundles of an older revision are then exported again.
EXPORTER_REVISION = 1

# The features that a manifest may require.
GPU_KERNELS = "gpu-kernels"  # the bundle has programs for treespec's own GPU kernels
FEATURES = (GPU_KERNELS,)

# The parts of a model that have a graph each. A part's name begins those of its tensors, caches and outputs.
TARGET, DRAFTER = "", "drafter."

Precision = Literal["int4", "int8", "fp16", "fp32"]
FloatType = Literal["fp16", "fp32"]

MAX_BLOCK_ROWS = 64
CORRECTION_TENSORS = {"none": (), "gru": ("gru_input", "gru_state", "mix", "readout"), "markov": ("markov", "readout")}

BYTES_PER_NUMBER = {"int4": 0.5, "int8": 1, "fp16": 2, "fp32": 4}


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
