"""The forward pass that several sequences share, for the executor that can run one."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from treespec.backends.nvidia.buffers import Buffers, Tensor
from treespec.backends.nvidia.regions import Regions
from treespec.bundle.schema import TARGET
from treespec_trt.driver import Launch, enqueue_all
from treespec_trt.layout import MAX_SEQUENCES


@runtime_checkable
class SharingExecutor(Protocol):
    """An executor whose kernels find each sequence's rows and KV cache through the input `spans`."""

    def shared_launches(self, rows: int, tensors: Mapping[str, Tensor]) -> list[Launch]:
        """Return the launches of a shared pass of `rows` tokens, whose inputs and outputs are at these addresses."""


class SharedPass:
    """The target model's shared pass at one size, recorded as a CUDA graph. It serves any sequences of that total."""

    def __init__(self, regions: Regions, buffers: Buffers, executor: SharingExecutor, size: int) -> None:
        self._regions, self._buffers, self._size = regions, buffers, size
        self._tensors = buffers.tensors(TARGET, size, shared=True)
        self.host = buffers.host(TARGET, size, shared=True)
        self._launches = executor.shared_launches(size, self._tensors)
        self.replay = regions.device.capture(self.enqueue)

    def enqueue(self) -> None:
        self._buffers.upload_inputs(TARGET, self._size, shared=True)
        self._regions.enqueue_commit(self._tensors, MAX_SEQUENCES)
        enqueue_all(self._launches, self._regions.device.stream)
        self._buffers.download_results(TARGET, self._size)
