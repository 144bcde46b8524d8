"""The decoder's operations in treespec's own GPU kernels, as a program that cuda-native and TensorRT both run.

A dense layer takes ten launches: two norms, four products, three for attention, and one to quantise the MLP's middle.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from treespec.backends.base import DRAFT_LOGITS, TOP_LOGITS
from treespec.backends.nvidia.buffers import buckets_for
from treespec.backends.nvidia.executors.weights import BITS, weight_size
from treespec.backends.nvidia.kernel_support import is_looked_up_on_card
from treespec.bundle.manifest import CORRECTION_TENSORS, DRAFTER, BlockDrafter, Manifest
from treespec.core.layers import Activation
from treespec_export.graph.model_graphs import build_part
from treespec_trt.attention import Attention
from treespec_trt.experts import Experts
from treespec_trt.norm import Normalize, Quantize
from treespec_trt.operation import ROWS, Operation, Tensor
from treespec_trt.packing import BLOCK, Embed
from treespec_trt.product import Product
from treespec_trt.program import Program, Weight
from treespec_trt.search import BeamSearch
from treespec_trt.top_logits import TopLogits


@dataclass(frozen=True)
class Activations:
    """The names of a value's two forms in the program. The kernel that makes it writes only those that are read."""

    width: int
    floats: str | None
    quantized: str | None = None


def build_program(manifest: Manifest, part: str) -> Program:
    """Lower one part of a model that the kernels can serve."""
    program, drafter = Program(), manifest.block_drafter
    rows = drafter.rows if drafter and part == DRAFTER else None
    build_part(manifest, part, partial(KernelLowering, program, manifest, rows))
    program.prune()
    return program


class KernelLowering:
    def __init__(self, program: Program, manifest: Manifest, rows: int | None, part: str) -> None:
        """`rows` fixes the rows of the pass, as in a drafter's block."""
        self._program, self._manifest, self._rows = program, manifest, rows
        self._spec, self._tensors = manifest.decoder(part), manifest.tensors

    def embed(self) -> Activations:
        manifest, drafter, hidden = self._manifest, self._manifest.block_drafter, self._spec.hidden
        table = drafter.embedding if drafter and self._spec.part == DRAFTER else manifest.embedding
        if not is_looked_up_on_card(table, manifest):
            return Activations(hidden, self._input("embeddings", "float32", 1, ROWS, hidden))
        stored = self._tensors[table]
        embed = Embed(stored.shape[0], hidden, BITS[stored.encoding], self._spec.embedding_scale)
        results = self._add(embed, tokens=self._input("tokens", "int32", ROWS), table=self._weight(table))
        return Activations(hidden, results["embeddings"])

    def norm(self, inputs: Activations, name: str) -> Activations:
        operation = Normalize(inputs.width, self._spec.norm_epsilon)
        results = self._add(operation, input=inputs.floats, weights=self._weight(name))
        return Activations(inputs.width, results["normed"], results["quantized"])

    def add_and_norm(
        self, residual: Activations, update: Activations, name: str, update_norm: str | None
    ) -> tuple[Activations, Activations]:
        results = self._add(
            Normalize(width := residual.width, self._spec.norm_epsilon),
            input=residual.floats,
            update=update.floats,
            update_weights=update_norm and self._weight(update_norm),
            weights=self._weight(name),
        )
        return Activations(width, results["sum"]), Activations(width, results["normed"], results["quantized"])

    def linear(self, inputs: Activations, *names: str) -> Activations:
        product = self._product_with(*names)
        weights = map(self._weight, names) if product.is_quantized else [self._weight(*names)]
        matrices = dict(zip(("first", "second"), weights, strict=False))
        return self._multiply(product, inputs, bias=self._bias(*names), **matrices)

    def gated_linear(self, inputs: Activations, gate: str, up: str, activation: Activation) -> Activations:
        product = self._product_with(up)
        product = replace(product, widths=(2 * product.widths[0],), gate=activation)
        matrix, bias = self._weight(gate, up, interleaved=True), self._bias(gate, up, interleaved=True)
        return self._multiply(product, inputs, first=matrix, bias=bias)

    def attention(self, layer: int, packed: Activations) -> Activations:
        spec = self._spec.layers[layer].attention
        width, attended = spec.heads * spec.head_dim, self._attend(layer, packed, spec.heads)["attended"]
        return Activations(width, attended) if width % BLOCK else Activations(width, None, attended)

    def store(self, layer: int, packed: Activations) -> None:
        self._attend(layer, packed, heads=0)

    def experts(self, inputs: Activations, layer: int, shared: Activations | None) -> Activations:
        spec, name = self._spec.layers[layer].experts, partial(self._spec.tensor, layer)
        assert spec
        sizes = (inputs.width, spec.width, BITS[self._tensors[name("experts.down")].encoding], spec.count, spec.chosen)
        results = self._add(
            Experts(*sizes, spec.groups, spec.kept_groups, spec.scoring == "sigmoid", spec.normalize, spec.scale),
            input=inputs.floats,
            quantized=None if inputs.width % BLOCK else inputs.quantized,
            router=self._weight(name("router")),
            bias=self._weight(name("expert_bias")) if spec.scoring == "sigmoid" else None,
            gate_up=self._weight(name("experts.gate_up")),
            down=self._weight(name("experts.down")),
            shared=shared.floats if shared else None,
        )
        return Activations(inputs.width, results["mixed"])

    def score(self, normed: Activations) -> None:
        manifest, first_scored = self._manifest, self._input("first_scored", "int32", 1)
        product = replace(self._product_with("head"), widths=(manifest.text.token_count,), cap=manifest.logit_softcap)
        logits = self._multiply(product, normed, first=self._weight("head"), first_scored=first_scored)
        self._rank(logits, TOP_LOGITS, first_scored=first_scored, temperature=self._input("temperature", "float32", 1))

    def fuse_taps(self, states: Sequence[Activations]) -> Activations:
        taps = {f"input.{index}": state.floats for index, state in enumerate(states)}
        joined = self._add(Quantize(states[0].width, len(states)), **taps)["quantized"]
        return self.linear(Activations(len(states) * states[0].width, None, joined), f"{DRAFTER}fuse")

    def score_block(self, normed: Activations, drafter: BlockDrafter) -> None:
        self._rows = drafter.depth  # from here on there is a row for each depth
        guessing = self._add(Normalize(normed.width, first_row=drafter.first_row), input=normed.floats)
        self._program.expose(guessing["normed"], f"{DRAFTER}hidden")
        logits = self.linear(Activations(normed.width, None, guessing["quantized"]), drafter.head)
        top = self._rank(logits, DRAFT_LOGITS)
        if drafter.correction != "none":
            self._search(drafter, top)

    def _search(self, drafter: BlockDrafter, top: int) -> None:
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
        spec, reach = self._spec.layers[layer].attention, buckets_for(self._manifest)[-1]
        attention = Attention(
            heads=heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            frequencies=tuple(spec.rope.frequencies),
            amplitude=spec.rope.attention_factor,
            scale=spec.scale,
            softcap=spec.softcap,
            window=spec.window,
            causal=spec.causal,
            norm_epsilon=self._spec.norm_epsilon,
            reach=reach,
        )
        cache, place = attention.outputs()["present_keys"], f"{self._spec.part}{layer}"
        results = self._add(
            attention,
            packed=packed.floats,
            past_keys=self._input(f"past_keys.{place}", cache.dtype, *cache.shape),
            past_values=self._input(f"past_values.{place}", cache.dtype, *cache.shape),
            layout=self._input("layout", "int32", 2 + reach),
            visible=self._input("visible", "int32", ROWS, reach // 32),
            query_weights=self._weight(self._spec.tensor(layer, "q_norm")) if spec.qk_norm and heads else None,
            key_weights=self._weight(self._spec.tensor(layer, "k_norm")) if spec.qk_norm else None,
        )
        for name in ("present_keys", "present_values"):
            self._program.expose(results[name], f"{name}.{place}")
        return results

    def _rank(self, logits: Activations, top: int, **options: str) -> int:
        """Make outputs of the logits, each row's best of them and its log-sum-exp. Return how many are the best."""
        assert logits.floats
        top = min(top, logits.width)
        results = self._add(TopLogits(logits.width, top), logits=logits.floats, **options)
        for name, tensor in {"logits": logits.floats, **results}.items():
            self._program.expose(tensor, self._spec.part + name)
        return top

    def _product_with(self, *names: str) -> Product:
        matrices = [self._tensors[name] for name in names]
        widths, bits = zip(*((matrix.shape[0], BITS[matrix.encoding]) for matrix in matrices), strict=True)
        if not matrices[0].block:  # export has left them in fp32, and they are stacked into one
            widths, bits = (sum(widths),), bits[:1]
        return Product(matrices[0].shape[1], widths, bits)

    def _multiply(self, product: Product, inputs: Activations, **others: str | None) -> Activations:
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
        name, weight = f"weights.{'+'.join(sources)}", Weight(sources, interleaved)
        self._program.weights[name] = weight
        self._program.tensors[name] = Tensor("int32", (weight_size(weight, self._tensors) // 4,))
        return name

    def _input(self, name: str, dtype: str, *shape: int | str) -> str:
        if name not in self._program.inputs:
            self._program.inputs.append(name)
            self._program.tensors[name] = Tensor(dtype, shape).with_rows(self._rows)
        return name

    def _add(self, operation: Operation, **inputs: str | None) -> dict[str, str]:
        return self._program.add(operation, self._rows, **inputs)
