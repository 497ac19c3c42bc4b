"""Data parallelism: each device takes a share of every batch's rows, and holds a copy of all else.

Every process reads the same batches. XLA adds the sums and extremes across devices. Weights that are read
from disk, or that the user put on a mesh, are held in shares, which a quantized model joins as it runs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from qjax.devices import check_devices
from qjax.errors import QjaxError

_AXIS = "batch"

_mesh: ContextVar[Mesh | None] = ContextVar("mesh", default=None)


@contextmanager
def data_parallel(devices: Sequence[Any] | None = None) -> Iterator[None]:
    """Splits the batches of calibration, learning and evaluation over devices, inside this `with` block.

    After `jax.distributed.initialize` the devices include other hosts', and every process must make the same
    calls.

    Args:
        devices: JAX devices. By default, all of them.
    """
    devices = jax.devices() if devices is None else list(devices)
    check_devices(devices)
    token = _mesh.set(None if devices == jax.devices()[:1] else Mesh(np.array(devices), (_AXIS,)))
    try:
        yield
    finally:
        _mesh.reset(token)


def device_count() -> int:
    """The number of shares that a batch is split into."""
    return 1 if (mesh := _mesh.get()) is None else mesh.size


def split(tree: Any, axis: int | None = 0) -> Any:
    """The arrays spread over the devices along an axis. Without one that they can share, each has a copy."""

    def placed(x: Any) -> Any:
        shares = axis is not None and x.shape[axis] % device_count() == 0
        return _placed(x, PartitionSpec(*[None] * (axis or 0), _AXIS) if shares else PartitionSpec())

    return tree if _mesh.get() is None else jax.tree.map(placed, tree)


def replicate(tree: Any) -> Any:
    """The arrays with a copy on every device."""
    return _placed(tree, PartitionSpec())


def weight(x: jax.Array) -> jax.Array:
    """A weight that has just been read. Under `data_parallel`, each device gets a share of its last axis."""
    return split(x, x.ndim - 1) if jax.process_count() == 1 else x  # a process reads and rounds on its own


def automatic(tree: Any) -> Any:
    """The arrays with the same shares, on meshes without explicit axes, which `jax.make_mesh` gives them."""

    def placed(x: Any) -> Any:
        if not _has_explicit_axes(x):
            return x
        mesh = x.sharding.mesh
        return jax.device_put(
            x, NamedSharding(Mesh(np.asarray(mesh.devices), mesh.axis_names), x.sharding.spec)
        )

    return jax.tree.map(placed, tree)


def check_outside_mesh(tree: Any) -> None:
    """Inside such a mesh, JAX would not compute with the arrays that `automatic` makes."""
    is_inside = AxisType.Explicit in jax.sharding.get_abstract_mesh().axis_types
    if is_inside and any(map(_has_explicit_axes, jax.tree.leaves(tree))):
        raise QjaxError("The weights are on a mesh with explicit axes. Make this call outside jax.set_mesh.")


def _has_explicit_axes(x: Any) -> bool:
    own = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return isinstance(own, NamedSharding) and AxisType.Explicit in own.mesh.axis_types


def keep_whole(tree: Any) -> Any:
    """Inside `jit`: joins the shares of weights. XLA might otherwise split a float sum, and so change it."""

    def whole(x: Any) -> Any:
        mesh = jax.typeof(x).sharding.mesh if isinstance(x, jax.core.Tracer) else None
        if mesh is None or set(mesh.axis_types) != {AxisType.Auto}:
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(whole, tree)


def keep_replicated(tree: Any) -> Any:
    """Inside `jit`: has every device hold these results whole."""
    if (mesh := _mesh.get()) is None:
        return tree
    # Traces are kept by the mesh's shape, so they may not name its devices.
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh.abstract_mesh, PartitionSpec()))


def gather(tree: Any) -> Any:
    """The whole arrays, in NumPy. Every process must call it, unless they are replicated."""

    def whole(x: Any) -> np.ndarray:
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            x = jax.jit(_same, out_shardings=NamedSharding(x.sharding.mesh, PartitionSpec()))(x)  # type: ignore[attr-defined]
        return np.asarray(x)

    return jax.tree.map(whole, tree)


def is_first_process() -> bool:
    """Whether this is the one process that reads and writes the results folder."""
    return jax.process_index() == 0


def from_first_process(tree: Any) -> Any:
    """The first process's arrays, on every process. The others pass arrays of the same shapes."""
    if jax.process_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    return multihost_utils.broadcast_one_to_all(tree)


def _same(x: jax.Array) -> jax.Array:
    return x


def _placed(tree: Any, spec: PartitionSpec) -> Any:
    if (mesh := _mesh.get()) is None:
        return tree
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), gather(tree)
    )
