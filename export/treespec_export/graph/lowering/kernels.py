"""The decoder's operations in treespec's own GPU kernels, as a program that cuda-native and TensorRT both run.

A dense layer takes ten launches: two norms, four matmuls, three for attention, and one to quantize the input of the
MLP's down projection. Linear attention takes three too, and one more for the whole pass, which plans its walk.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from treespec.backends.base import DRAFT_LOGITS, TOP_LOGITS
from treespec.backends.forward_pass import build_part
from treespec.backends.nvidia.buffers import buckets_for
from treespec.backends.nvidia.executors.weights import BITS, format_of, weight_size
from treespec.backends.nvidia.kernel_support import is_looked_up_on_gpu
from treespec.bundle.schema import CORRECTION_TENSORS, DRAFT_TOKEN_IDS, DRAFTER, GPU_RINGS, BlockDrafter, Manifest
from treespec.core.layers import Activation
from treespec_trt.attention import Attention
from treespec_trt.clusters import ClusteredHead
from treespec_trt.deltanet import DeltaNet, WalkPlan
from treespec_trt.elementwise import BlockConv, SigmoidGate
from treespec_trt.experts import Experts
from treespec_trt.hidden_log import LogHidden, ParentHidden
from treespec_trt.matmul import Product, skipped_words
from treespec_trt.norm import Concat, Normalize, PerLayerGate, Quantize
from treespec_trt.operation import ROWS, Operation, Tensor
from treespec_trt.packing import BLOCK, Embed
from treespec_trt.program import Program, Weight
from treespec_trt.search import CANDIDATES, BeamSearch
from treespec_trt.top_logits import TopLogits


@dataclass(frozen=True)
class Activations:
    """A value, as the names of its float32 and its int8 tensor in the program.

    The kernel that computes the value writes only the forms that a later kernel reads.
    """

    width: int
    floats: str | None
    quantized: str | None = None
    # The input and the weights of the RMS norm whose result this is. A kernel that can apply that norm itself reads
    # these instead, which saves a launch.
    norm: tuple[str | None, str] | None = None

    @property
    def source_and_weights(self) -> tuple[str | None, str | None]:
        return self.norm or (self.floats, None)


def _activations(width: int, results: dict[str, str]) -> Activations:
    """Return the value of an operation whose outputs are those of `floats_and_quantized`."""
    return Activations(width, results["results"], results.get("quantized"))


def build_program(manifest: Manifest, part: str) -> Program:
    """Return the kernel program for one part of a model. The kernels must support the model."""
    program, drafter = Program(), manifest.block_drafter
    num_tokens = drafter.rows if drafter and part == DRAFTER else None
    build_part(manifest, part, partial(KernelLowering, program, manifest, num_tokens))
    program.prune()
    return program


class KernelLowering:
    """A `Lowering` that adds one part's operations to a kernel program."""

    def __init__(self, program: Program, manifest: Manifest, num_tokens: int | None, part: str) -> None:
        """Start a lowering. `num_tokens` fixes the size of the batch, as for a drafter's block."""
        self._program, self._manifest, self._num_tokens = program, manifest, num_tokens
        self._spec, self._tensors = manifest.decoder(part), manifest.tensors
        self._has_token_ids = part == DRAFTER and DRAFT_TOKEN_IDS in manifest.tensors
        self._walk_plan: str | None = None

    def embed(self) -> Activations:
        stored = self._tensors[table := self._spec.embedding]
        vocab, width = stored.shape
        if not is_looked_up_on_gpu(table, self._manifest):
            return Activations(width, self._input("embeddings", "float32", 1, ROWS, width))
        embed = Embed(vocab, width, BITS[stored.encoding], self._spec.embedding_scale)
        results = self._add(embed, tokens=self._input("tokens", "int32", ROWS), table=self._weight(table))
        return Activations(width, results["embeddings"])

    def look_up(self, table: str) -> Activations:
        width = self._tensors[table].shape[1]
        return Activations(width, self._input(f"lookup.{table}", "float32", 1, ROWS, width))

    def add(self, left: Activations, right: Activations) -> Activations:
        update, weights = left.source_and_weights
        operation = Normalize(left.width, self._spec.norm_epsilon)
        results = self._add(operation, input=right.floats, update=update, update_weights=weights)
        return Activations(left.width, results["sum"], results["quantized"])

    def concat(self, values: Sequence[Activations]) -> Activations:
        ports: dict[str, str | None] = {}
        for index, value in enumerate(values):
            ports[f"input.{index}"], ports[f"weights.{index}"] = value.source_and_weights
        concat = Concat(values[0].width, len(values), self._spec.norm_epsilon)
        return _activations(concat.count * concat.width, self._add(concat, **ports))

    def norm(self, inputs: Activations, name: str) -> Activations:
        operation, weights = Normalize(inputs.width, self._spec.norm_epsilon), self._weight(name)
        results = self._add(operation, input=inputs.floats, weights=weights)
        return Activations(inputs.width, results["normed"], results["quantized"], (inputs.floats, weights))

    def add_and_norm(
        self, residual: Activations, update: Activations, name: str, update_norm: str | None, scalar: str | None = None
    ) -> tuple[Activations, Activations]:
        results = self._add(
            Normalize(width := residual.width, self._spec.norm_epsilon),
            input=residual.floats,
            update=update.floats,
            update_weights=update_norm and self._weight(update_norm),
            weights=self._weight(name),
            scalar=scalar and self._weight(scalar),
        )
        return Activations(width, results["sum"]), Activations(width, results["normed"], results["quantized"])

    def linear(self, inputs: Activations, *names: str) -> Activations:
        product = self._describe_product(*names)
        weights = map(self._weight, names) if product.is_quantized else [self._weight(*names)]
        matrices = dict(zip(("first", "second"), weights, strict=False))
        return self._multiply(product, inputs, bias=self._bias(*names), **matrices)

    def gated_linear(self, inputs: Activations, gate: str, up: str, activation: Activation) -> Activations:
        product = self._describe_product(up)
        product = replace(product, widths=(2 * product.widths[0],), gate=activation)
        matrix, bias = self._weight(gate, up, interleaved=True), self._bias(gate, up, interleaved=True)
        return self._multiply(product, inputs, first=matrix, bias=bias)

    def attention(self, layer: int, packed: Activations) -> Activations:
        spec = self._spec.attention(layer)
        width, attended = spec.heads * spec.head_dim, self._attend(layer, packed, spec.heads)["attended"]
        return Activations(width, attended) if width % BLOCK or spec.output_gate else Activations(width, None, attended)

    def store_kv(self, layer: int, packed: Activations) -> None:
        self._attend(layer, packed, heads=0)

    def sigmoid_gate(self, values: Activations, gates: Activations) -> Activations:
        return _activations(
            values.width, self._add(SigmoidGate(values.width), values=values.floats, gates=gates.floats)
        )

    def linear_attention(self, layer: int, inputs: Activations, packed: Activations) -> Activations:
        spec, index = self._spec.linear_attention(layer), self._spec.cache_index(layer)
        self._walk_plan = self._walk_plan or self._add(WalkPlan(), **self._layout_and_mask())["plan"]
        weights = ("conv", "decay_and_beta", "a_log", "dt_bias", "state_norm")
        results = self._add(
            DeltaNet(**vars(spec), hidden=inputs.width, norm_epsilon=self._spec.norm_epsilon),
            input=inputs.floats,
            packed=packed.floats,
            plan=self._walk_plan,
            state=self._input(f"state.{index}", "float32", *spec.state_shape),
            conv_state=self._input(f"conv_state.{index}", "float32", *spec.conv_state_shape),
            past_log=self._log(f"past_log.{index}", spec.log_width),
            **self._layout_and_mask(),
            **{name: self._weight(self._spec.tensor(layer, name)) for name in weights},
        )
        self._program.expose(results["present_log"], f"present_log.{index}")
        return _activations(spec.value_width, results)

    def block_conv(self, layer: int, values: Activations, kernels: Activations, base: str, side: int) -> Activations:
        spec = self._spec.layers[layer].block_conv
        assert spec
        conv = BlockConv(values.width, spec.kernel, spec.group_size, side)
        results = self._add(conv, values=values.floats, kernels=kernels.floats, base=self._weight(base))
        return _activations(values.width, results)

    def per_layer_gate(
        self, layer: int, gates: Activations, projected: Activations, embeddings: Activations
    ) -> Activations:
        results = self._add(
            PerLayerGate(gates.width, layer, len(self._spec.layers), self._spec.hidden, self._spec.norm_epsilon),
            gates=gates.floats,
            projected=projected.floats,
            embeddings=embeddings.floats,
            weights=self._weight("per_layer_norm"),
        )
        return _activations(gates.width, results)

    def experts(
        self, inputs: Activations, layer: int, shared: Activations | None, router_inputs: Activations | None = None
    ) -> Activations:
        spec, name = self._spec.layers[layer].experts, partial(self._spec.tensor, layer)
        assert spec
        gate_up, down = (format_of(self._tensors[name(f"experts.{each}")]) for each in ("gate_up", "down"))
        routing = (spec.groups, spec.kept_groups, spec.scoring == "sigmoid", spec.normalize, spec.scale)
        activation = (spec.activation, spec.swiglu_limit)
        results = self._add(
            Experts(inputs.width, spec.width, gate_up, spec.count, spec.chosen, *routing, down, *activation),
            input=inputs.floats,
            quantized=None if inputs.width % BLOCK else inputs.quantized,
            router=self._weight(name("router")),
            bias=self._weight(name("expert_bias")) if spec.scoring == "sigmoid" else None,
            gate_up=self._weight(name("experts.gate_up")),
            down=self._weight(name("experts.down")),
            shared=shared.floats if shared else None,
            shared_gate=self._weight(name("shared_gate")) if spec.shared_gate else None,
            router_input=router_inputs.floats if router_inputs else None,
            router_bias=self._bias(name("router")),
            gate_up_bias=self._bias(name("experts.gate_up")),
            down_bias=self._bias(name("experts.down")),
            expert_scales=self._weight(name("expert_scales")) if spec.own_norms else None,
        )
        return Activations(inputs.width, results["mixed"])

    def log_hidden(self, hidden: Activations) -> None:
        log = self._log("past_hidden_log", hidden.width)
        results = self._add(LogHidden(hidden.width), hidden=hidden.floats, past_log=log, **self._layout_and_mask())
        self._program.expose(results["present_log"], "present_hidden_log")

    def parent_hidden(self) -> Activations:
        # A pass that has written to the log reads it by its new name, so that TensorRT keeps the two steps in order.
        width, is_written = self._manifest.mtp_hidden, "present_hidden_log" in self._program.outputs
        results = self._add(
            ParentHidden(width),
            last_hidden=self._input("last_hidden", "float32", 1, width),
            log="present_hidden_log" if is_written else self._log("past_hidden_log", width),
            **self._layout_and_mask(),
        )
        return Activations(width, results["parents"])

    def compute_logits(self, normed: Activations) -> None:
        manifest, head, logits_start = self._manifest, self._spec.head, self._input("first_scored", "int32", 1)
        product = self._describe_product(head)
        if head == "head":
            product = replace(product, widths=(manifest.text.token_count,), cap=manifest.logit_softcap)
        if self._spec.part == DRAFTER and manifest.mtp and manifest.mtp.top_clusters:
            logits = self._apply_clustered_head(product, normed, manifest.mtp.top_clusters)
        else:
            logits = self._apply_head(product, normed, head, first_scored=logits_start)
        self._output_logits(
            logits, TOP_LOGITS, first_scored=logits_start, temperature=self._input("temperature", "float32", 1)
        )

    def fuse_target_states(self, states: Sequence[Activations]) -> Activations:
        ports = {f"input.{index}": state.floats for index, state in enumerate(states)}
        joined = self._add(Quantize(states[0].width, len(states)), **ports)["quantized"]
        return self.linear(Activations(len(states) * states[0].width, None, joined), f"{DRAFTER}fuse")

    def compute_draft_logits(self, normed: Activations, drafter: BlockDrafter) -> None:
        self._num_tokens = drafter.depth  # the operations from here on have one token for each depth
        predicting = self._add(Normalize(normed.width, first_row=drafter.first_row), input=normed.floats)
        self._program.expose(predicting["normed"], f"{DRAFTER}hidden")
        quantized = Activations(normed.width, None, predicting["quantized"])
        product = replace(self._describe_product(drafter.head), cap=drafter.logit_softcap)
        logits = self._apply_head(product, quantized, drafter.head)
        top = self._output_logits(logits, DRAFT_LOGITS)
        if drafter.correction != "none":
            self._add_beam_search(drafter, top)

    def _add_beam_search(self, drafter: BlockDrafter, top: int) -> None:
        table, readout = self._tensors[drafter.correction_table], self._tensors[f"{DRAFTER}readout"]
        search = BeamSearch(
            depth=drafter.depth,
            plain_depths=drafter.plain_depths,
            top=top,
            hidden=drafter.shape.hidden,
            vocab=drafter.shape.vocab,
            table_width=table.shape[1],
            table_bits=BITS[table.encoding],
            rank=readout.shape[1],
            readout_bits=BITS[readout.encoding],
            state=self._tensors[f"{DRAFTER}gru_state"].shape[1] if drafter.correction == "gru" else 0,
            is_gated=drafter.correction == "selector",
            candidates=drafter.candidates or CANDIDATES,
        )
        head = {name: DRAFTER + name for name in CORRECTION_TENSORS[drafter.correction] if name != "markov"}
        results = self._add(
            search,
            request=self._input("search", "int32", 3),
            **{name: DRAFTER + name for name in ("hidden", "top_ids", "top_logits", "log_totals")},
            **{port: self._weight(name) for port, name in {"table": drafter.correction_table, **head}.items()},
        )
        for name, tensor in results.items():
            self._program.expose(tensor, f"lattice.{name}")

    def _attend(self, layer: int, packed: Activations, heads: int) -> dict[str, str]:
        spec, max_batch_tokens = self._spec.attention(layer), buckets_for(self._manifest)[-1]
        owner, index = self._manifest.cache_of(self._spec.part, layer)
        attention = Attention(
            heads=heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            frequencies=tuple(spec.rope.frequencies),
            amplitude=spec.rope.attention_factor,
            scale=spec.scale,
            softcap=spec.softcap,
            window=spec.window,
            skips_first=spec.skips_first,
            causal=spec.causal,
            norm_epsilon=self._spec.norm_epsilon,
            reach=max_batch_tokens,  # this field and `amplitude` are keys of the stored program
            is_gated=spec.output_gate,
            window_from_root=spec.window_from_root,
            value_norm=spec.value_norm,
            ring=self._manifest.kv_shapes(owner)[index].ring if GPU_RINGS in self._manifest.requires else 0,
            shares_kv=spec.kv_source is not None,
            committed_only=spec.committed_only,
        )
        place, name = f"{owner}{index}", partial(self._spec.tensor, layer)
        results = self._add(
            attention,
            packed=packed.floats,
            **self._caches(attention, place),
            **self._layout_and_mask(),
            query_weights=self._weight(name("q_norm")) if spec.qk_norm and heads else None,
            key_weights=self._weight(name("k_norm")) if spec.qk_norm and not attention.shares_kv else None,
            sinks=self._weight(name("sinks")) if spec.sinks and heads else None,
        )
        for port in () if attention.shares_kv else ("present_keys", "present_values"):
            self._program.expose(results[port], f"{port}.{place}")
        return results

    def _caches(self, attention: Attention, place: str) -> dict[str, str]:
        """Return attention's inputs for the keys and values of one cache.

        A cache that this pass has written is read by its new name, so that TensorRT keeps the two layers in order.
        """
        ports, cache = {}, attention.cache
        for kind in ("keys", "values"):
            if (name := f"present_{kind}.{place}") not in self._program.outputs:
                name = self._input(f"past_{kind}.{place}", cache.dtype, *cache.shape)
            ports[kind if attention.shares_kv else f"past_{kind}"] = name
        return ports

    def _layout_and_mask(self) -> dict[str, str]:
        max_batch_tokens = buckets_for(self._manifest)[-1]
        return {
            "layout": self._input("layout", "int32", 2 + max_batch_tokens),
            "visible": self._input("visible", "int32", ROWS, max_batch_tokens // 32),  # the attention mask, as bits
        }

    def _log(self, name: str, width: int) -> str:
        return self._input(name, "float32", *Tensor.log_of(width).shape)

    def _apply_head(self, product: Product, normed: Activations, head: str, **options: str) -> Activations:
        """Add an output head's product, with the input by which the runtime reduces a packed head for drafting."""
        if product.is_quantized and not self._has_token_ids:
            options["skipped"] = self._input(f"{self._spec.part}skipped", "int32", skipped_words(product.width))
        return self._multiply(product, normed, first=self._weight(head), **options)

    def _apply_clustered_head(self, product: Product, normed: Activations, top: int) -> Activations:
        clusters = self._tensors[centroids := f"{DRAFTER}centroids"].shape[0]
        results = self._add(
            ClusteredHead(normed.width, product.bits[0], clusters, product.width // clusters, top),
            input=normed.floats,
            quantized=normed.quantized if product.is_quantized else None,
            centroids=self._weight(centroids),
            head=self._weight(self._spec.head),
        )
        return Activations(product.width, results["results"])

    def _output_logits(self, logits: Activations, top: int, **options: str) -> int:
        """Output the logits, and each token's top logits and log-sum-exp. Return the number of top logits."""
        assert logits.floats
        top = min(top, logits.width)
        token_ids = self._weight(DRAFT_TOKEN_IDS) if self._has_token_ids else None
        results = self._add(TopLogits(logits.width, top), logits=logits.floats, token_ids=token_ids, **options)
        for name, tensor in {"logits": logits.floats, **results}.items():
            self._program.expose(tensor, self._spec.part + name)
        return top

    def _describe_product(self, *names: str) -> Product:
        matrices = [self._tensors[name] for name in names]
        widths, bits = zip(*((matrix.shape[0], format_of(matrix)) for matrix in matrices), strict=True)
        if not matrices[0].block:  # matrices that could not be quantized are fp32, and are stacked into one
            widths, bits = (sum(widths),), bits[:1]
        return Product(matrices[0].shape[1], widths, bits)

    def _multiply(self, product: Product, inputs: Activations, **others: str | None) -> Activations:
        """Add a product, after quantizing its inputs if the matrix needs that and no kernel has done it yet."""
        if not product.is_quantized:
            others["input"] = inputs.floats
        elif inputs.quantized:
            others["quantized"] = inputs.quantized
        else:
            others["quantized"] = self._add(Quantize(inputs.width), **{"input.0": inputs.floats})["quantized"]
        return Activations(product.width, self._add(product, **others)["results"])

    def _bias(self, *matrices: str, interleaved: bool = False) -> str | None:
        names = [f"{name}.bias" for name in matrices]
        return self._weight(*names, interleaved=interleaved) if names[0] in self._tensors else None

    def _weight(self, *sources: str, interleaved: bool = False) -> str:
        """Declare a weight that stacks or interleaves these stored tensors, and return its name in the program."""
        name, weight = f"weights.{'+'.join(sources)}", Weight(sources, interleaved)
        self._program.weights[name] = weight
        self._program.tensors[name] = Tensor("int32", (weight_size(weight, self._tensors) // 4,))
        return name

    def _input(self, name: str, dtype: str, *shape: int | str) -> str:
        if name not in self._program.inputs:
            self._program.inputs.append(name)
            self._program.tensors[name] = Tensor(dtype, shape).with_rows(self._num_tokens)
        return name

    def _add(self, operation: Operation, **inputs: str | None) -> dict[str, str]:
        return self._program.add(operation, self._num_tokens, **inputs)
