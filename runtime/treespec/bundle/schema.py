"""The dataclasses of manifest.json. Their fields' names are its JSON keys, so none may be renamed."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Literal

from treespec.bundle import checksums
from treespec.bundle.hashing import StoredFile
from treespec.core.layers import DecoderSpec, KvShape, LayerSpec, LinearAttentionSpec, ring_size
from treespec.utils.records import FileFormat

FORMAT = FileFormat("treespec-bundle", 2, "a treespec manifest")  # version 2 adds the manifest's `requires`

# Raise this whenever a fix changes what an export writes. Cached bundles of an older revision are then exported again.
EXPORTER_REVISION = 2

# The features that a manifest may require.
GPU_KERNELS = "gpu-kernels"  # the bundle has programs for treespec's own GPU kernels
LINEAR_ATTENTION = "linear-attention"  # Qwen3.5's layers: Gated DeltaNet, and gates on attention and the shared expert
MTP = "mtp"  # the bundle has an MTP head
DFLASH2 = "dflash2"  # its block drafter has sliding layers, convolutions, a selector, or scaled embeddings or logits
INT4_BLOCK_32 = "int4-block-32"  # an int4 matrix has a scale, of either sign, for every 32 inputs
INT4_MINIMA = "int4-minima"  # an int4 matrix has unsigned integers, and a minimum beside each scale
GEMMA4 = "gemma4"  # Gemma 4's layers
GPT_OSS = "gpt-oss"  # attention sinks, and experts with biases and a limited SwiGLU
MXFP4 = "mxfp4"  # experts in that encoding
GPU_RINGS = "gpu-rings"  # the programs for the GPU kernels keep the KV caches of sliding layers as rings
EAGLE3 = "eagle3"  # its `mtp` is an EAGLE-3 drafter
ASSISTANT = "assistant"  # its `mtp` is Gemma 4's assistant
SPECULATORS = "speculators"  # its block drafter has a reduced vocabulary, `window_from_root` or `taps_before_norm`
FEATURES = (
    *(GPU_KERNELS, LINEAR_ATTENTION, MTP, DFLASH2, INT4_BLOCK_32, INT4_MINIMA),
    *(GEMMA4, GPT_OSS, MXFP4, GPU_RINGS, EAGLE3, ASSISTANT, SPECULATORS),
)

# A bundle has one or two parts, each with its own graph: the target model, and any block drafter or MTP head. A part's
# name is the prefix of the names of its tensors, caches and outputs.
TARGET, DRAFTER = "", "drafter."

PER_LAYER_EMBEDDING = "per_layer_embedding"  # a table [vocab, layers * per_layer_width]
# If a drafter's head has rows for only some tokens, or in another order, this fp32 vector has each row's token.
DRAFT_TOKEN_IDS = f"{DRAFTER}token_ids"

Precision = Literal["int4", "int8", "fp16", "fp32"]
Encoding = Literal[Precision, "mxfp4"]
FloatType = Literal["fp16", "fp32"]

MAX_BLOCK_ROWS = 64  # the most tokens in a block drafter's block
CORRECTION_TENSORS = {
    "none": (),
    "gru": ("gru_input", "gru_state", "mix", "readout"),
    "markov": ("markov", "readout"),
    "selector": ("markov", "markov_gate", "readout"),  # a Markov head whose vector is multiplied by markov_gate(hidden)
}

BYTES_PER_NUMBER = {"mxfp4": 0.5, "int4": 0.5, "int8": 1, "fp16": 2, "fp32": 4}
TENSOR_ALIGNMENT = 64  # offsets in the weights file are multiples of this


@dataclass(frozen=True)
class Experts:
    """The sizes of a mixture of experts, which takes the place of the MLP in some or all layers."""

    layers: int  # how many layers have experts
    count: int
    chosen: int  # experts for each token
    width: int  # the intermediate size of one expert
    shared: int  # the intermediate size of the shared expert, or 0 if there is none

    def share_read(self, batch_size: int | None) -> float:
        """Return the share of the experts that a batch of that many tokens is expected to read, or 1 for None."""
        return 1 - (1 - self.chosen / self.count) ** batch_size if batch_size else 1


@dataclass(frozen=True)
class LinearLayers:
    """The layers that have linear attention in place of attention. All have the same sizes."""

    count: int
    spec: LinearAttentionSpec


@dataclass(frozen=True)
class LayerGroup:
    """Layers that have the same sizes, in a model whose layers differ."""

    count: int
    intermediate: int
    kv_heads: int
    head_dim: int
    shares_kv: bool  # they have only queries


@dataclass(frozen=True)
class ModelDims:
    """The sizes of a model, which decide what a forward pass costs. Stored files call them its `shape`."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    experts: Experts | None = None
    linear: LinearLayers | None = field(default=None, repr=False)  # the repr names a model's stored prefixes
    # If these are set, `intermediate`, `kv_heads` and `head_dim` are the first layer's.
    groups: tuple[LayerGroup, ...] | None = field(default=None, repr=False)
    per_layer_width: int | None = field(default=None, repr=False)  # as in `LayerSpec`

    @property
    def kv_layers(self) -> int:
        """The number of layers that have attention, rather than linear attention."""
        return self.layers - (self.linear.count if self.linear else 0)

    @property
    def attention_groups(self) -> tuple[LayerGroup, ...]:
        """Those layers, grouped by their sizes."""
        return self.groups or (LayerGroup(self.kv_layers, self.intermediate, self.kv_heads, self.head_dim, False),)

    @property
    def value_width(self) -> int:
        """The numbers in one token's values over all layers. Its keys have as many."""
        return sum(each.count * each.kv_heads * each.head_dim for each in self.attention_groups if not each.shares_kv)

    def matrix_weights(self, batch_size: int | None = None) -> tuple[float, int]:
        """Count the matrix weights in the layers, and those in the output head.

        If `batch_size` is given, count only the experts that a batch of that many tokens is expected to read.
        """
        widths: float = self.layers * (self.intermediate + (self.per_layer_width or 0))
        widths += sum(each.count * (each.intermediate - self.intermediate) for each in self.attention_groups)
        if experts := self.experts:
            read = experts.count * experts.share_read(batch_size)
            widths += experts.layers * (read * experts.width + experts.shared - self.intermediate)
        attention = 2 * (
            sum(each.count * self.heads * each.head_dim for each in self.attention_groups) + self.value_width
        )
        if linear := self.linear:
            attention += linear.count * (linear.spec.conv_width + 2 * linear.spec.value_width)
            attention += self.kv_layers * self.heads * self.head_dim  # the other layers of such a model have a gate
        return self.hidden * (attention + 3 * widths), self.vocab * self.hidden

    def matrices_size(self, precision: str, int8_bytes: int = 1, batch_size: int | None = None) -> float:
        """Estimate the bytes of the weights that `matrix_weights` counts.

        The output head and the value projections are at least int8. An int8 weight takes `int8_bytes`.
        """
        widths = {**BYTES_PER_NUMBER, "int4": 0.5 + 2 / 64, "int8": int8_bytes}
        in_layers, in_head = self.matrix_weights(batch_size)
        in_values = self.hidden * self.value_width
        return (in_layers - in_values) * widths[precision] + (in_head + in_values) * max(widths[precision], int8_bytes)

    def counts(self) -> dict[str, int]:
        """Return the sizes that must be above zero, by name."""
        experts = {f"experts.{name}": size for name, size in vars(self.experts).items()} if self.experts else {}
        sizes = vars(self) | experts
        if self.linear:
            sizes |= {f"linear.spec.{name}": size for name, size in vars(self.linear.spec).items()}
            sizes |= {"linear.count": self.linear.count, "layers less linear.count": self.kv_layers}
        for index, group in enumerate(self.groups or ()):
            sizes |= {f"groups[{index}].{name}": size for name, size in vars(group).items() if name != "shares_kv"}
        others = ("experts", "experts.shared", "linear", "groups")
        return {name: size for name, size in sizes.items() if name not in others and size is not None}


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in the weights file.

    A quantized matrix is its signed integers times its float16 scales. An int4 matrix may have a float16 minimum for
    each scale, and is then `scale * integer + minimum` with unsigned integers.

    Only experts can be mxfp4. Their nibbles lie as in int4, and each is a sign bit and an index into 0, 0.5, 1, 1.5, 2,
    3, 4, 6. A block of 32 has one byte for a scale, which stands for 2 ** (byte - 127).
    """

    encoding: Encoding
    shape: list[int]  # [outputs, inputs] for a matrix
    offset: int
    block: int | None = None  # how many consecutive inputs share a scale
    scales_offset: int | None = None
    minima_offset: int | None = None

    @property
    def extents(self) -> list[tuple[int, int]]:
        """The start and the end in bytes of its values, and of any scales and minima."""
        count = math.prod(self.shape)
        extents = [(self.offset, self.offset + count * int(8 * BYTES_PER_NUMBER[self.encoding]) // 8)]
        starts = [start for start in (self.scales_offset, self.minima_offset) if start is not None]
        scale_bytes = 1 if self.encoding == "mxfp4" else 2
        return extents + [(start, start + scale_bytes * count // self.block) for start in starts if self.block]

    @property
    def nbytes(self) -> int:
        return sum(end - start for start, end in self.extents)


@dataclass(frozen=True)
class TextSettings:
    """The chat template and special tokens, which a checkpoint keeps beside tokenizer.json."""

    chat_template: str | None
    special_tokens: dict[str, str]  # the template's variables: bos_token and the like
    end_ids: list[int]
    token_count: int  # logits past this are padding, and are never chosen
    longest_token: int  # in characters
    tool_use_template: str | None = None  # takes the place of `chat_template` in a request that has tools
    default_system: str | None = None  # the system message of a conversation that has none
    suppressed_ids: list[int] | None = None  # tokens that a reply never has


@dataclass(frozen=True)
class GpuGraphs:
    """Which GPU backends a bundle has graphs for, and what the export measured for them.

    Each backend that the exporter knew is a key of either `caches` or `refusals`.
    """

    caches: dict[str, FloatType]  # for each backend with a graph, the type of its attention and KV cache
    refusals: dict[str, str]  # for each other backend, why it has no graph
    fp32_matrices: list[str]  # matrices that are multiplied in fp32, because fp16 would overflow
    rounding: float  # the error in the reference logits that rounding to fp16 alone causes
    # The error that the int8 activations of treespec's GPU kernels cause. None if the bundle has no programs for them.
    int8_rounding: float | None = None


@dataclass(frozen=True)
class BlockDrafter:
    """A neural drafter that proposes a block of tokens in one forward pass, from the target's hidden states."""

    source: str
    family: Literal["dflash", "dflash2", "domino", "dspark"]
    shape: ModelDims
    taps: list[int]  # the target layers whose hidden states the drafter reads; -1 is the embeddings
    rows: int  # the tokens in a block: the newest token of the text, and then mask tokens
    first_row: int  # the index in the block whose logits draft the next token
    mask_token: int
    correction: Literal["none", "gru", "markov", "selector"]  # the head that conditions a token on its ancestors
    plain_depths: int  # how many of the first depths the correction head leaves unchanged
    # These two are keys of the manifest's `tensors`. They name the target's tensors if the drafter's are equal to them.
    embedding: str
    head: str
    layers: list[LayerSpec] | None = None  # None in bundles of the first release
    is_automatic: bool = False  # `--drafter auto` chose it, so it leaves the default of thinking as it is
    candidates: int | None = None  # if set, the correction head always chooses among this many of a depth's best tokens
    embedding_scale: float = 1.0
    logit_softcap: float = 0.0  # as the manifest's, and applied before the correction head
    taps_before_norm: bool = False  # the last tap is the last layer's output, and is read before the final norm

    @property
    def window(self) -> int | None:
        """The window of its sliding layers, which all have the same, or None if it has none."""
        return max((layer.attention.window for layer in self.layers or () if layer.attention), default=0) or None

    @property
    def depth(self) -> int:
        """The number of tokens that one block drafts."""
        return self.rows - self.first_row

    @property
    def correction_table(self) -> str:
        """The name of the embedding table in which the correction head looks up a path's tokens."""
        return self.embedding if self.correction == "gru" else f"{DRAFTER}markov"


@dataclass(frozen=True)
class MtpHead:
    """A checkpoint's multi-token prediction head, or a drafter that works like one: EAGLE-3, or Gemma 4's assistant.

    It predicts the token after t from t's embedding and a hidden state of the token before t. That state comes from the
    target model if the token is committed, and otherwise from the head's own last pass.
    """

    shape: ModelDims  # its `vocab` counts the rows of its output head
    # An assistant's layers read the target's KV caches. The others have one layer, so their keys and values follow from
    # their input alone.
    layers: list[LayerSpec]
    family: Literal["mtp", "eagle3", "assistant"] = "mtp"
    source: str | None = None  # None if it is part of the model's checkpoint
    # Keys of the manifest's `tensors`. None stands for the target's embedding.
    embedding: str | None = None
    head: str = "head"
    # The next three are EAGLE-3's.
    taps: list[int] = field(default_factory=list)  # as in `BlockDrafter`, but rising, and all before the final norm
    norms_residual: bool = False  # the layer's residual is the hidden state after its norm
    norms_output: bool = False  # the next pass reads the output after the final norm
    # An assistant's head may be divided into equal clusters of rows, one for each row of its `centroids`. Then only
    # those of the best so many clusters are scored.
    top_clusters: int = 0


@dataclass(frozen=True)
class Diffusion:
    """The special tokens of a diffusion model, in which each position predicts its own token."""

    mask_token: int
    end_token: int  # fills the rest of the canvas after the reply


@dataclass(frozen=True)
class Manifest:
    """The contents of a bundle's manifest.json. docs/reference/bundle.md describes each key."""

    source: str
    precision: Precision
    shape: ModelDims
    max_context: int
    default_context: int
    window: int | None  # how many positions a sliding-window layer attends to, the token's own included
    text: TextSettings
    sampling: dict[str, int | float]  # the checkpoint's default sampling options
    embedding: str  # a key of `tensors`
    tensors: dict[str, StoredTensor]
    files: dict[str, StoredFile]
    gpu: GpuGraphs | None = None
    block_drafter: BlockDrafter | None = None
    native_matrices: list[str] | None = None  # packed for treespec's CPU operators; None without their graphs
    draft_model: str | None = None  # the source of the draft model, whose bundle lies inside this one
    diffusion: Diffusion | None = None
    # Bundles of the first release lack the next three fields. Only their graphs hold this information.
    layers: list[LayerSpec] | None = None
    embedding_scale: float = 1.0
    logit_softcap: float = 0.0  # the logits become softcap * tanh(logit / softcap); 0 means no cap
    requires: list[str] = field(default_factory=list)  # features that a release must know to read the bundle
    exporter_revision: int = 0  # the EXPORTER_REVISION that wrote the bundle; 0 in bundles of the first release
    hub_commits: dict[str, str] = field(default_factory=dict)  # by id, for the model and any drafter from the hub
    family: str | None = None  # the model_type of its architecture; None in bundles of earlier releases
    mtp: MtpHead | None = None  # never together with `block_drafter`
    quantization: str | None = None  # the format of a checkpoint that was quantized already, like Q4_K_M or AWQ
    base_model: str | None = None  # the id or name of the model that such a checkpoint, or a GGUF file, is a copy of
    requested_precision: Precision | None = None  # the export's --precision; None if left out, and in earlier releases

    @property
    def precision_flags(self) -> list[str]:
        """The exporter's flags that give every matrix the same encoding again."""
        is_implied = self.quantization is not None or self.precision == "int4"
        precision = self.requested_precision or (None if is_implied else self.precision)
        return ["--precision", precision] if precision else []

    @property
    def parameters(self) -> int:
        """The number of the target model's weights, without the few of its norms, biases and routers."""
        in_layers, in_head = self.shape.matrix_weights()
        return round(in_layers) + in_head * (1 if self.embedding == "head" else 2)

    @property
    def drafter_part(self) -> BlockDrafter | MtpHead | None:
        """The record of the part `DRAFTER`, if there is one."""
        return self.block_drafter or self.mtp

    def head_of(self, part: str) -> str:
        """Return the name of a part's output head."""
        return self.drafter_part.head if part == DRAFTER and self.drafter_part else "head"

    def embedding_of(self, part: str) -> str:
        """Return the name of a part's embedding table."""
        return (part == DRAFTER and self.drafter_part and self.drafter_part.embedding) or self.embedding

    @property
    def paired_drafter(self) -> str | None:
        """The name of a drafter that was exported into the same weights file. The model's own MTP head has none."""
        return self.drafter_part.source if self.drafter_part else None

    @property
    def has_own_mtp(self) -> bool:
        """Whether it has the MTP head of the model's own checkpoint."""
        return self.mtp is not None and self.mtp.source is None

    @property
    def parts(self) -> dict[str, ModelDims]:
        """The dims of the target model and of any block drafter or MTP head, by part."""
        return {TARGET: self.shape} | ({DRAFTER: self.drafter_part.shape} if self.drafter_part else {})

    @property
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The float32 arrays that a sequence keeps beside its KV cache, and which cannot be rewound. Often none."""
        shapes: dict[str, tuple[int, ...]] = {}
        if linear := self.shape.linear:
            shapes["state"] = (linear.count, *linear.spec.state_shape)
            shapes["conv_state"] = (linear.count, *linear.spec.conv_state_shape)
        if self.mtp:
            shapes["last_hidden"] = (1, self.mtp_hidden)  # of the last committed token
        return shapes

    @property
    def mtp_hidden(self) -> int:
        """The width of the hidden states that an MTP head reads, or 0 if there is no head."""
        if not self.mtp:
            return 0
        return (self.mtp.shape if self.mtp.family == "eagle3" else self.shape).hidden

    def kv_shapes(self, part: str) -> list[KvShape]:
        """Return the sizes of a part's KV caches, by `DecoderSpec.cache_index`. Only the target's can be rings."""
        if self.layers is None:
            dims = self.parts[part]
            return [KvShape(dims.kv_heads, dims.head_dim)] * dims.kv_layers
        specs = (layer.attention for layer in self.decoder(part).layers)
        return [
            KvShape(
                spec.kv_heads,
                spec.head_dim,
                ring_size(spec.window) if spec.window and spec.causal and part == TARGET and not self.diffusion else 0,
            )
            for spec in specs
            if spec and spec.kv_source is None
        ]

    def cache_bytes(self, context: int, number_bytes: int = 2, has_rings: bool = True) -> int:
        """Return the memory of one sequence's keys and values, a drafter's included, for a text of this length."""
        return sum(
            2 * number_bytes * shape.kv_heads * shape.head_dim * (shape.slots(context) if has_rings else context)
            for part in self.parts
            for shape in self.kv_shapes(part)
        )

    def cache_of(self, part: str, layer: int) -> tuple[str, int]:
        """Return the part that has the KV cache which a layer attends to, and the cache's index there."""
        source = self.decoder(part).attention(layer).kv_source
        owner, own_layer = (part, layer) if source is None else (TARGET, source)
        return owner, self.decoder(owner).cache_index(own_layer)

    def lookups(self, part: str) -> list[str]:
        """Return the further tables in which a part's pass looks its tokens up, besides its own embedding."""
        if part != TARGET:
            return []
        own_embedding = [self.mtp.embedding] if self.mtp and self.mtp.embedding else []
        return [PER_LAYER_EMBEDDING] * bool(self.shape.per_layer_width) + own_embedding

    @property
    def state_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.state_shapes.values()))

    def layer_matrices(self, part: str) -> dict[str, StoredTensor]:
        """Return the matrices of one part's layers, by name. A `kv` is left out if it is a view of a `qkv`."""
        views = {name.replace(".qkv", ".kv") for name in self.tensors if ".qkv" in name}
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if name.startswith(f"{part}layers.") and len(tensor.shape) == 2 and name not in views
        }

    def matrices_size(self, part: str = TARGET, batch_size: int | None = None) -> float:
        """Return the bytes of one part's layers and output head, or an estimate if the manifest has no tensors.

        If `batch_size` is given, count only the experts that a batch of that many tokens is expected to read.
        """
        dims = self.parts[part]
        if not self.tensors:
            return dims.matrices_size(self.precision, batch_size=batch_size)
        read = dims.experts.share_read(batch_size) if dims.experts else 1
        sizes = (each.nbytes * (read if ".experts." in name else 1) for name, each in self.layer_matrices(part).items())
        return sum(sizes) + self.tensors[self.head_of(part)].nbytes

    def decoder(self, part: str) -> DecoderSpec:
        """Return the description of one part. The manifest must have `layers`."""
        layers, scale = self.layers, self.embedding_scale
        if part == DRAFTER and (block := self.block_drafter):
            layers, scale = block.layers, block.embedding_scale
        elif part == DRAFTER and (mtp := self.mtp):
            layers, scale = mtp.layers, 1 if mtp.embedding else scale
        assert layers is not None
        return DecoderSpec(part, self.parts[part].hidden, layers, scale, self.embedding_of(part), self.head_of(part))

    def to_json(self) -> str:
        # The first release ignores `requires`, so only a higher version makes it refuse the bundle.
        version = FORMAT.version if self.requires else 1
        values = asdict(self)
        values[checksums.KEY] = checksums.compute_checksums(values)
        return json.dumps(FORMAT.header | {"format_version": version} | values, indent=1)
