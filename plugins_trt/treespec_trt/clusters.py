"""The output head of Gemma 4's assistant: the kernels of kernels/clusters.cu around a matmul. A row is a token."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.matmul import Product, skipped_words
from treespec_trt.operation import Call, Tensor

MAX_CLUSTERS = 4096

_THREADS = 256
DEFINES = {"THREADS": _THREADS, "MAX_CLUSTERS": MAX_CLUSTERS}


@dataclass(frozen=True)
class ClusteredHead:
    """Multiply each token by the rows of `head` in its `top` best clusters, and give -1e30 for the other rows.

    It takes the tokens both as floats, in `input`, and as `quantized`. A cluster is `cluster_size` neighbouring rows,
    and its score is the token's product with its row of the fp32 `centroids`. Of a packed head, only the tiles that
    some token needs are read.
    """

    hidden: int
    bits: int  # the `Format` of `head`
    clusters: int
    cluster_size: int
    top: int

    def __post_init__(self) -> None:
        if not 1 <= self.top <= self.clusters <= MAX_CLUSTERS:
            raise ValueError(f"{self.top} of {self.clusters} clusters cannot be chosen: the limit is {MAX_CLUSTERS}")

    def outputs(self) -> dict[str, Tensor]:
        return {"results": Tensor.rows_of(self.clusters * self.cluster_size)}

    def launches(self, call: Call) -> Iterator[Launch]:
        device, rows, width = call.device, call.rows, self.clusters * self.cluster_size
        kernel = partial(device.kernel, "clusters.cu", DEFINES, threads=_THREADS)
        words, sizes = skipped_words(width), [self.clusters, self.cluster_size]
        scores, is_chosen, skipped = (call.scratch(4 * size) for size in (rows * self.clusters,) * 2 + (words,))
        floats, quantized, centroids, head, results = call.at("input", "quantized", "centroids", "head", "results")

        tensors = {"input": floats, "first": centroids, "results": scores}
        yield from Product(self.hidden, (self.clusters,), (32,)).launches(Call(device, tensors, rows))
        yield kernel("choose_clusters").launch((rows, 1, 1), [scores, is_chosen], [self.clusters, self.top])
        yield kernel("skip_panels").launch((blocks_for(words, _THREADS), 1, 1), [is_chosen, skipped], [rows, *sizes])
        tensors |= {"quantized": quantized, "first": head, "skipped": skipped, "results": results}
        yield from Product(self.hidden, (width,), (self.bits,)).launches(Call(device, tensors, rows))
        yield kernel("mask_clusters").launch((rows, blocks_for(width, _THREADS), 1), [is_chosen, results], sizes)
