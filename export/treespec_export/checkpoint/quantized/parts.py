"""The stored tensors that make up one quantized matrix, and the checks of their types and shapes."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NoReturn

from treespec.errors import TreespecError
from treespec_export.checkpoint.config import DOWNLOAD_AGAIN
from treespec_export.checkpoint.quantized.arrays import StoredArray
from treespec_export.checkpoint.quantized.settings import WHOLE


class Parts:
    """A matrix's tensors by the ends of their names, like `qweight` and `scales`. Its layout takes them one by one."""

    def __init__(self, folder: Path, name: str, arrays: dict[str, StoredArray]) -> None:
        self.folder, self.name, self.arrays = folder, name, dict(arrays)

    def __contains__(self, part: str) -> bool:
        return part in self.arrays

    def take(self, part: str, dtypes: Collection[str], shape: Sequence[int | None] | None = None) -> StoredArray:
        """Remove and return a part. A None in `shape` stands for any size but 0."""
        if part not in self.arrays:
            self.refuse(f"lacks its {part}")
        array = self.arrays.pop(part)
        if array.dtype not in dtypes:
            self.refuse(f"has its {part} as {array.dtype}, where it must be {' or '.join(dtypes)}")
        if shape is not None and (
            len(shape) != len(array.shape)
            or not all(found and size in (None, found) for size, found in zip(shape, array.shape, strict=True))
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            self.refuse(f"has the shape {list(array.shape)} for its {part}, where it must be [{wanted}]")
        return array

    def find_tile(
        self, shape: tuple[int, int], scales: Sequence[int], tiles: Sequence[tuple[int, int]]
    ) -> tuple[int, int]:
        """Return the first of the `tiles` that gives a matrix this shape of `scales`. Those at its edges may be cut."""
        for tile in tiles:
            height, width = (size if each == WHOLE else min(each, size) for each, size in zip(tile, shape, strict=True))
            if tuple(scales) == (ceil_div(shape[0], height), ceil_div(shape[1], width)):
                return height, width
        self.refuse(f"has {list(scales)} scales for {list(shape)} weights, which fits no group size in the config")

    def refuse(self, problem: str) -> NoReturn:
        raise TreespecError(f"In {self.folder}, the quantized matrix {self.name} {problem}. {DOWNLOAD_AGAIN}")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
