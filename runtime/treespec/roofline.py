"""Estimating what a pass costs on a GPU from its data sheet, until it has been measured."""

from dataclasses import dataclass

from treespec.bundle import Shape

FORMULA = (
    "Not measured. Seconds = (max(weight bytes / bandwidth, 2 * weights * rows / flops) + max(cache bytes read / "
    "bandwidth, 4 * layers * heads * head_dim * slots read * rows / flops)) / 0.7 + 0.00002 * layers"
)

_EFFICIENCY = 0.7  # llama.cpp reaches 62-85% of a card's bandwidth
_LAUNCHES_PER_LAYER_S = 20e-6  # an assumed ten kernels of 2 µs


@dataclass(frozen=True)
class Roofline:
    gigabytes_per_second: float
    teraflops: float  # dense fp16 with fp32 accumulation

    def __post_init__(self) -> None:
        if not (self.gigabytes_per_second > 0 and self.teraflops > 0):
            raise ValueError("a roofline's figures must be above zero")

    def milliseconds(self, shape: Shape, precision: str, rows: int, slots_read: int) -> float:
        products = self._seconds(shape.matrices_size(precision, rows=rows), 2 * sum(shape.matrix_weights(1)) * rows)
        numbers = 2 * shape.layers * shape.head_dim * slots_read  # keys and values, for one head
        attention = self._seconds(2 * numbers * shape.kv_heads, 2 * numbers * shape.heads * rows)
        return round(1000 * ((products + attention) / _EFFICIENCY + shape.layers * _LAUNCHES_PER_LAYER_S), 3)

    def _seconds(self, size: float, operations: float) -> float:
        return max(size / (self.gigabytes_per_second * 1e9), operations / (self.teraflops * 1e12))
