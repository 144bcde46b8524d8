"""Merging a LoRA adapter into its base's tensors as they are read, so that no merged copy is ever stored.

The result computes what PEFT's model does before any merge. That differs from PEFT's own merge where the base ties its
output head to its embedding: an update of one of the two leaves the other as it was, as it did in training.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import NoReturn

import numpy as np

from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.lora_config import MERGE_IN_PEFT, LoraConfig
from treespec_export.checkpoint.reader import FLOAT_TYPES, Checkpoint, row_ranges
from treespec_export.checkpoint.tensor_names import is_encoder, name_in_text_model
from treespec_export.checkpoint.weights_files import list_files, require_adapter_weights
from treespec_export.quantization.blocks import QuantizedRows

_HEAD = "lm_head"
# A tensor's name in an adapter: a module, and a part of it. Some trainers leave in the adapter's name, "default".
_ADAPTER_TENSOR = re.compile(
    r"(?P<module>.+?)\.(?:"
    r"lora_(?:embedding_)?(?P<factor>[AB])(?:\.default)?(?:\.weight)?"
    r"|lora_B(?:\.default)?\.(?P<lora_bias>bias)"
    r"|lora_(?P<magnitude>magnitude)_vector(?:\.default)?(?:\.weight)?"
    r"|token_adapter\.trainable_(?P<tokens>tokens)_delta(?:\.default)?"
    r"|(?:(?P<wrapper>base_layer|token_adapter\.base_layer|original_module|modules_to_save)(?:\.default)?\.)?"
    r"(?P<parameter>weight|bias))"
)


@dataclass(frozen=True)
class _Merged:
    """How one tensor is computed: from stored values, with each of the changes that are set."""

    checkpoint: Checkpoint  # the base, or the adapter if that replaces the tensor
    name: str
    update: Callable[[range], Floats] | None = None  # returns what is added to these rows
    magnitude: str | None = None  # the adapter's tensor with DoRA's norms
    tokens: tuple[list[int], str] | None = None  # the rows that are replaced, and the adapter's tensor that has them


class MergedCheckpoint(Checkpoint):
    """A base's tensors with an adapter merged in. Every tensor of the adapter is applied, or else refused by name.

    `embedding` is the family's name for its embedding module, and `tied` says whether its config ties the head to it.
    With `interleaves`, the experts are gpt-oss's, whose gate and up projections take turns in `gate_up_proj`.
    """

    def __init__(self, base: Checkpoint, folder: Path, embedding: str, tied: bool, interleaves: bool) -> None:
        self.folder, self.tensors, self.is_standard = base.folder, dict(base.tensors), False
        self.quantization, self.optional = base.quantization, base.optional
        self._config, self._interleaves = LoraConfig(folder), interleaves
        self._adapter = Checkpoint(folder, require_adapter_weights(list_files(folder), folder))
        self._read = lru_cache(maxsize=4)(self._adapter.read)  # enough for the factors of one layer's experts
        self._column_norms = cache(self._find_column_norms)
        self._merged = {name: _Merged(base, name) for name in base.tensors}
        self._names = {name_in_text_model(name): name for name in base.tensors}
        self._tables = (f"{embedding}.weight", f"{_HEAD}.weight")
        self._embeddings = (self._tables[0], "embed_tokens_per_layer.weight")
        modules = self._group_by_module()
        changes_tables = any(name_in_text_model(module) in (embedding, _HEAD) for module in modules)
        is_tied = tied and changes_tables and self._separate_tables(base)
        if is_tied:
            self._share_stored_table(modules)
        for module, parts in modules.items():
            self._replace_parameters(module, parts)
        for module, parts in modules.items():
            if "tokens" in parts:
                self._replace_tokens(module, parts.pop("tokens"), is_tied)
        for module, parts in modules.items():
            if parts:
                self._add_lora(module, parts)
        self.vocab = self._require_equal_tables() if changes_tables else None
        for name, merged in self._merged.items():
            if merged.update or merged.tokens:  # a quantized base's integers no longer give these weights
                self.tensors[name] = replace(self.tensors[name], block_format=None)
                self.optional -= {name}

    def slices(self, name: str, rows: range | None = None) -> Iterator[Floats]:
        merged, shape = self._merged[name], self.tensors[name].shape
        if not (merged.update or merged.tokens):
            yield from merged.checkpoint.slices(merged.name, rows)
            return
        magnitude = self._read(merged.magnitude) if merged.magnitude else None
        column_norms = None
        if magnitude is not None and name_in_text_model(name) in self._embeddings:
            column_norms = self._column_norms(name)
        for each in row_ranges(shape, rows):
            with np.errstate(all="ignore"):  # the result is checked
                values = self._updated(name, each)
                if magnitude is not None and column_norms is not None:
                    values *= magnitude / column_norms
                elif magnitude is not None:
                    values *= (magnitude[each.start : each.stop] / np.linalg.norm(values, axis=1))[:, None]
            if not np.isfinite(values).all():
                self._refuse(f"makes values of {name} that are not finite", "Use an earlier checkpoint of it.")
            yield values

    def quantized_slices(self, name: str, rows: range | None = None) -> Iterator[QuantizedRows]:
        merged = self._merged[name]
        return merged.checkpoint.quantized_slices(merged.name, rows)

    def _find_column_norms(self, name: str) -> Floats:
        """Return DoRA's norms for an embedding. Its outputs are its columns, so they run over all the tokens."""
        ranges = row_ranges(self.tensors[name].shape)
        squares = sum(np.square(self._updated(name, each), dtype=np.float64).sum(0) for each in ranges)
        return np.asarray(np.sqrt(squares), np.float32)

    def _updated(self, name: str, rows: range) -> Floats:
        """Return these rows of a tensor with every change but DoRA's."""
        merged = self._merged[name]
        values = np.zeros([len(rows), *self.tensors[name].shape[1:]], np.float32)
        # Trainable tokens may add rows that are not stored.
        if stored := range(rows.start, min(rows.stop, merged.checkpoint.tensors[merged.name].shape[0])):
            values[: len(stored)] = merged.checkpoint.read(merged.name, stored)
        if merged.tokens:
            indices, trained = merged.tokens
            for index, row in zip(indices, self._read(trained), strict=True):
                if index in rows:
                    values[index - rows.start] = row
        return values + merged.update(rows) if merged.update else values

    def _group_by_module(self) -> dict[str, dict[str, str]]:
        """Return the names of the adapter's tensors, by their module and then by their part in it."""
        modules: dict[str, dict[str, str]] = defaultdict(dict)
        for name, tensor in self._adapter.tensors.items():
            if is_encoder(name):  # only the text model is exported
                continue
            if not (match := _ADAPTER_TENSOR.fullmatch(name)):
                self._refuse(f"holds {name}, which is no part of a LoRA that treespec implements", MERGE_IN_PEFT)
            if tensor.dtype not in FLOAT_TYPES:
                self._refuse(f"stores {name} as {tensor.dtype}", "Save it in F32, F16 or BF16.")
            part = "lora_bias" if match["lora_bias"] else match["factor"] or match["magnitude"] or match["tokens"]
            if match["parameter"]:
                is_copy = match["wrapper"] == "modules_to_save" or (
                    not match["wrapper"] and self._config.trains_copy_of(match["module"])
                )
                part = f"trained_{match['parameter']}" if is_copy else match["parameter"]
            modules[match["module"]][part] = name
        if not modules:
            self._refuse("has no tensors for the text model", "Save it again, with the whole state gathered.")
        return dict(modules)

    def _separate_tables(self, base: Checkpoint) -> bool:
        """Give the embedding and the head a tensor each. Return whether the two are one table in the base."""
        stored = [self._names[table] for table in self._tables if table in self._names]
        if len(stored) != 1:
            return bool(stored) and base.are_equal(stored[0], base, stored[1])
        prefix = self._names.get("norm.weight", "").removesuffix("norm.weight")
        head_prefix = prefix.removesuffix("model.") if prefix == "language_model.model." else ""
        for table, name in zip(self._tables, (prefix + self._tables[0], head_prefix + self._tables[1]), strict=True):
            self._names[table], self.tensors[name] = name, base.tensors[stored[0]]
            self._merged[name] = _Merged(base, stored[0])
        return True

    def _share_stored_table(self, modules: dict[str, dict[str, str]]) -> None:
        """Use a tied table that the adapter stores for both the embedding and the head, though it names only one."""
        tables = [parts for module, parts in modules.items() if name_in_text_model(f"{module}.weight") in self._tables]
        for part in ("weight", "trained_weight") if self._config.ensure_weight_tying else ("weight",):
            for source in (parts[part] for parts in tables if part in parts):
                for table in self._tables:
                    self._replace(self._names[table], source)

    def _replace_parameters(self, module: str, parts: dict[str, str]) -> None:
        """Use the weights and biases that the adapter stores whole. A trained copy wins over the original."""
        for part in ("weight", "bias", "trained_weight", "trained_bias"):
            if source := parts.pop(part, None):
                self._replace(self._find(f"{module}.{part.removeprefix('trained_')}", source), source)

    def _replace(self, name: str, source: str) -> None:
        shape, found = self.tensors[name].shape, self._adapter.tensors[source].shape
        if name_in_text_model(name) in self._tables and found and found[0]:  # the vocabulary may have been resized
            shape = [found[0], *shape[1:]]
        self._require_shape(source, shape)
        self._merged[name], self.tensors[name] = _Merged(self._adapter, source), self._adapter.tensors[source]
        self.optional -= {name}

    def _replace_tokens(self, module: str, source: str, is_tied: bool) -> None:
        """Replace the rows of the trainable tokens, in a tied head too unless that has trainable tokens of its own."""
        name, indices = self._find(f"{module}.weight", source), self._config.token_indices(module)
        self._require_shape(source, [len(indices), *self.tensors[name].shape[1:]])
        names, (embedding, head) = [name], map(self._names.get, self._tables)
        if is_tied and name == embedding and head and not self._merged[head].tokens:
            names.append(head)
        for each in names:
            rows, *others = self.tensors[each].shape
            added = {index for index in indices if index >= rows}
            if added and max(added) >= rows + len(added):
                self._refuse_missing_rows(each)
            self.tensors[each] = replace(self.tensors[each], shape=[rows + len(added), *others])
            self._merged[each] = replace(self._merged[each], tokens=(indices, source))

    def _add_lora(self, module: str, parts: dict[str, str]) -> None:
        needed = {"A", "B", "magnitude"} if self._config.use_dora else {"A", "B"}
        if parts.keys() - {"lora_bias"} != needed:
            self._refuse(
                f"has {', '.join(sorted(parts))} for {module}, where its config implies {', '.join(sorted(needed))}",
                "Check that the config and the weights belong to the same adapter.",
            )
        if (experts := re.sub(r"(\.base_layer)+$", "", module)).endswith(".experts") and len(parts) == 2:
            self._add_to_experts(experts, parts["A"], parts["B"])
            return
        name, a, b = self._find(f"{module}.weight", parts["A"]), parts["A"], parts["B"]
        is_embedding = name_in_text_model(name) in self._embeddings
        # PEFT reaches a router, which is no linear layer, by its parameter's name, and matches patterns against that.
        is_parameter = module.endswith((".gate", ".router")) and bool(self._config.file.get("target_parameters"))
        key = f"{module}.weight" if is_parameter else module
        rank, scale, shape = self._config.rank(key), self._config.scale(key), self.tensors[name].shape
        outputs, inputs = (shape[-1], shape[0]) if is_embedding else (shape[0], shape[-1])
        self._require_shape(a, [rank, inputs])
        self._require_shape(b, [outputs, rank])
        if len(shape) != 2:
            self._refuse(f"has a LoRA for {module}, which is no matrix", MERGE_IN_PEFT)
        if magnitude := parts.get("magnitude"):
            self._require_shape(magnitude, [outputs])

        def update(rows: range) -> Floats:
            left, right = (self._read(a).T, self._read(b).T) if is_embedding else (self._read(b), self._read(a))
            return scale * (left[rows.start : rows.stop] @ right)

        self._merged[name] = replace(self._merged[name], update=update, magnitude=magnitude)
        if bias := parts.get("lora_bias"):
            if (target := self._names.get(name_in_text_model(f"{module}.bias"))) is None:
                self._refuse(f"adds a lora_bias to {module}, which has no bias", "Train it without lora_bias.")
            self._require_shape(bias, [outputs])
            self._set_update(target, lambda rows: scale * self._read(bias)[rows.start : rows.stop])

    def _add_to_experts(self, module: str, a: str, b: str) -> None:
        """Apply one LoRA for all of a layer's gate_up_proj or down_proj, to experts that are stacked or not."""
        prefix = name_in_text_model(module)
        suffix = "_blocks" if f"{prefix}.down_proj_blocks" in self._names else ""
        is_fused = f"{prefix}.gate_up_proj{suffix}" in self._names
        is_transposed = self._interleaves and is_fused and not suffix
        if stacked := self._names.get(f"{prefix}.down_proj{suffix}"):
            count, hidden, width = (*self.tensors[stacked].shape, 0, 0)[:3]
            hidden, width = (width, hidden) if is_transposed else (hidden, width)
        else:
            hidden, width = (*self.tensors[self._find(f"{module}.0.down_proj.weight", a)].shape, 0)[:2]
            count = sum(name.startswith(f"{prefix}.") and name.endswith(".down_proj.weight") for name in self._names)
        # The names say only in which order PEFT wrapped the two parameters, so the shapes must tell them apart.
        is_down = [self._adapter.tensors[a].shape[1:], self._adapter.tensors[b].shape[:1]] == [[width], [hidden]]
        parameter, outputs, inputs = ("down_proj", hidden, width) if is_down else ("gate_up_proj", 2 * width, hidden)
        rank, scale = self._config.rank(f"{module}.{parameter}"), self._config.scale(f"{module}.{parameter}")
        self._require_shape(a, [count * rank, inputs])
        self._require_shape(b, [outputs, count * rank])

        def product(expert: int, rows: range) -> Floats:
            # A has each expert's rows together, whereas B's columns take turns among the experts.
            right = self._read(a)[expert * rank : (expert + 1) * rank]
            return scale * (self._read(b)[rows.start : rows.stop : rows.step, expert::count] @ right)

        def of_stack(own: range) -> Callable[[range], Floats]:
            axes = (0, 2, 1) if is_transposed else (0, 1, 2)
            return lambda experts: np.stack([product(expert, own) for expert in experts]).transpose(axes)

        def of_expert(expert: int, own: range) -> Callable[[range], Floats]:
            return lambda rows: product(expert, own[rows.start : rows.stop])

        pieces = {parameter: range(outputs)}
        if not is_down and not is_fused:
            pieces = {"gate_proj": range(width), "up_proj": range(width, outputs)}
            if self._interleaves:
                pieces = {"gate_proj": range(0, outputs, 2), "up_proj": range(1, outputs, 2)}
        for piece, own in pieces.items():
            if stacked:
                self._set_update(self._find(f"{module}.{piece}{suffix}", a), of_stack(own))
            else:
                for expert in range(count):
                    self._set_update(self._find(f"{module}.{expert}.{piece}.weight", a), of_expert(expert, own))

    def _set_update(self, name: str, update: Callable[[range], Floats]) -> None:
        self._merged[name] = replace(self._merged[name], update=update)

    def _require_equal_tables(self) -> int | None:
        """Return the size of the vocabulary, after checking that the embedding and the head agree on it."""
        rows = {name: self.tensors[name].shape[0] for name in map(self._names.get, self._tables) if name}
        if len(set(rows.values())) > 1:
            self._refuse_missing_rows(min(rows, key=rows.__getitem__))
        return max(rows.values(), default=None)

    def _find(self, parameter: str, source: str) -> str:
        """Return the base's name for a parameter. `source` is the adapter's tensor that needs it."""
        if (name := self._names.get(name_in_text_model(parameter))) is None:
            self._refuse(f"holds {source}, but {self.folder} has no {parameter}", "Check that this is its base.")
        return name

    def _require_shape(self, name: str, shape: list[int]) -> None:
        if (found := self._adapter.tensors[name].shape) != shape:
            self._refuse(
                f"has the shape {found} for {name}, where its config and its base imply {shape}",
                f"Check that {self.folder} is its base, and that the trainer saved the whole adapter.",
            )

    def _refuse_missing_rows(self, name: str) -> NoReturn:
        self._refuse(
            f"resizes the vocabulary, but lacks rows of {name} for it",
            "Save it with save_embedding_layers=True, or with both the embedding and lm_head in modules_to_save.",
        )

    def _refuse(self, problem: str, remedy: str) -> NoReturn:
        raise TreespecError(f"The adapter {self._adapter.folder} {problem}. {remedy}")
