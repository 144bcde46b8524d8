"""A bundle's kernel programs with their weights on the GPU, for cuda-native and for TensorRT's plugins."""

import json
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treespec.backends.nvidia.executors.weights import upload_weights, weight_size
from treespec.bundle.manifest import Bundle, graph_file
from treespec.errors import BackendError, TreespecError
from treespec.utils.files import write_atomically
from treespec.utils.paths import digest, home, wrap_os_errors
from treespec.utils.records import FileFormat, read_versioned
from treespec_trt.compiler import source_digest
from treespec_trt.driver import Device
from treespec_trt.matmul import GENERAL_TILES, TILES, Product
from treespec_trt.program import Program
from treespec_trt.tuning import time_tiles

_TILES_FORMAT = FileFormat("treespec-tiles", 1, "a list of tiles")


@dataclass(frozen=True)
class _TilesFile:
    tiles: dict[str, object]


def read_program(bundle: Bundle, part: str) -> Program:
    """Read a part's list of kernel launches, and check its weights against the manifest."""
    path, tensors = bundle.folder / graph_file("cuda-native", part), bundle.manifest.tensors
    try:
        with wrap_os_errors(path):
            program = Program.from_json(path.read_bytes())
        for name, weight in program.weights.items():  # the kernels would read past a matrix of another size
            if not tensors.keys() >= set(weight.sources) or weight_size(weight, tensors) != program.tensors[name].size(
                0
            ):
                raise ValueError(f"its {name} does not fit the manifest")
    except ValueError as error:
        raise BackendError(f"Cannot run {path}: {error}. Export the model again.") from None
    return program


class KernelModel:
    """The programs of some parts, with one copy of each weight on the GPU, and the tiles that were tuned for them."""

    def __init__(self, bundle: Bundle, parts: Collection[str], device: Device) -> None:
        self.programs = {part: read_program(bundle, part) for part in parts}
        weights = {name: weight for program in self.programs.values() for name, weight in program.weights.items()}
        self.addresses = upload_weights(bundle, weights, device)
        self._device = device
        self._tiles_file = _tiles_file(device)
        self._stored_tiles = _read_tiles(self._tiles_file)

    def choose_tiles(self, part: str, rows: int) -> None:
        """Choose each matrix product's tile for batches of `rows` tokens. One that is new to this GPU is timed."""
        device, layers = self._device, defaultdict[tuple[Product, int], list[dict[str, int]]](list)
        for node in self.programs[part].nodes:
            if isinstance(node.operation, Product) and node.operation.is_quantized:
                matrices = {port: self.addresses[name] for port, name in node.inputs.items() if name in self.addresses}
                layers[node.operation, node.rows or rows].append(matrices)
        for (product, count), matrices_by_layer in layers.items():
            tile = device.tiles.get(key := product.tuning_key(count)) or self._stored_tiles.get(key)
            if not isinstance(tile, str) or tile not in product.tiles_for(count):
                seconds = time_tiles(device, product, matrices_by_layer, count)
                tile = min(seconds, key=seconds.__getitem__)
            device.tiles[key] = tile

    def save_tiles(self) -> None:
        """Add the new choices to those that are stored for this GPU."""
        if any(self._stored_tiles.get(key) != tile for key, tile in self._device.tiles.items()):
            # The file is read again, since another process may have added to it.
            self._stored_tiles = _read_tiles(self._tiles_file) | self._device.tiles
            with suppress(TreespecError):  # then the next start times them again
                stored = _TILES_FORMAT.header | {"tiles": self._stored_tiles}
                write_atomically(self._tiles_file, json.dumps(stored, indent=1))


def _tiles_file(device: Device) -> Path:
    """Return the file of tuned tiles. Its name depends on the GPU, the kernels' source and the file's format."""
    gpu = [device.query_string("cuDeviceGetName"), device.multiprocessors]
    return (
        home() / "kernels" / f"tiles-{digest([_TILES_FORMAT.header, gpu, source_digest(), TILES, GENERAL_TILES])}.json"
    )


def _read_tiles(path: Path) -> dict[str, object]:
    with suppress(TreespecError):  # a file that is missing or damaged costs only the timing
        return read_versioned(_TilesFile, path, _TILES_FORMAT).tiles
    return {}
