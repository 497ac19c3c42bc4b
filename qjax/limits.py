"""How large a model, an array or a config may be. docs/limits.md lists these numbers.

They lie far above real files, so that a damaged or mistyped size is refused before it is allocated.
"""

import math
from collections.abc import Iterable

from qjax.errors import QjaxError

MAX_NODES = 200_000
MAX_TENSOR_VALUES = 2**32
MAX_PAD_COPIES = 100  # JAX traces a step for each copy
MAX_HEAD_SIZE = 2**16
MAX_TOKEN_ID = 2**24  # a tokenizer makes a table up to its greatest

# These three hold with aliases expanded too.
MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_DEPTH = 32
MAX_CONFIG_VALUES = 10_000

MAX_ROWS = 1000


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise QjaxError(f"The graph has more nodes than the limit of {MAX_NODES:,}.")


def check_pad_copies(shape: Iterable[int], widths: Iterable[Iterable[int]]) -> None:
    for size, pair in zip(shape, widths, strict=False):
        if max(pair) > MAX_PAD_COPIES * size:
            raise QjaxError(
                f"The padding repeats an axis more often than the limit of {MAX_PAD_COPIES} times."
            )


def check_tensor(what: str, shape: Iterable[int]) -> None:
    """`what` leads the message: "The tensor 'x'". An empty axis does not excuse the others."""
    sizes = tuple(map(int, shape))
    if math.prod(max(size, 1) for size in sizes) > MAX_TENSOR_VALUES:
        raise QjaxError(
            f"{what} has the shape {sizes!s:.120}, more than the limit of {MAX_TENSOR_VALUES:,} values."
        )
