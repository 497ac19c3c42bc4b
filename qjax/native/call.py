"""One JAX primitive that is a native kernel where there is one, and the same node in XLA everywhere else.

The choice waits until the program is lowered, since only then is it known whether that is for this CPU, for
another device, or for `jax.export`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AxisType, PartitionSpec

from qjax.native.library import kernels

Results = tuple[Array, ...]


class Launch(NamedTuple):
    """A kernel and its operands.

    Attributes:
        sizes: what the kernel is told, but for the number of examples, which goes in second place.
        rank: the number of axes of one example. All axes before those count examples, in the results too.
        with_examples: so many of the first operands have those axes.
    """

    sizes: tuple[int, ...]
    rank: int
    with_examples: int
    operands: tuple[Array, ...]

    def all_sizes(self) -> np.ndarray:
        x, (kernel, *rest) = self.operands[0], self.sizes
        return np.array([kernel, math.prod(x.shape[: x.ndim - self.rank]), *rest], np.int32)


def call(launch: Launch | None, in_xla: Callable[[], Results]) -> Results:
    """The results of `in_xla`, which the kernel also gives. They have no derivatives."""
    if launch is None or not any(isinstance(x, jax.core.Tracer) for x in launch.operands):
        return in_xla()
    if kernels().path is None:
        return in_xla()
    traced = jax.make_jaxpr(in_xla)()
    arrays = lax.stop_gradient([*launch.operands, *traced.consts])
    return tuple(_kernel.bind(*arrays, launch=launch._replace(operands=()), in_xla=_InXla(traced.jaxpr)))


@dataclass(frozen=True)
class _InXla:
    """A traced function of the last operands of the primitive."""

    jaxpr: Any

    def split(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        count = len(arrays) - len(self.jaxpr.constvars)
        return arrays[:count], arrays[count:]

    def __call__(self, *arrays: Array) -> Results:
        with jax.enable_x64(True):
            return tuple(jax.core.eval_jaxpr(self.jaxpr, self.split(arrays)[1]))


def _in_xla(*arrays: Array, in_xla: _InXla, **_: Any) -> Results:
    return in_xla(*arrays)


def _natively(*arrays: Array, launch: Launch, in_xla: _InXla) -> Results:
    operands, wanted = in_xla.split(arrays)[0], [result.aval for result in in_xla.jaxpr.outvars]
    x = operands[0]

    def run(*own: Array) -> Results:
        shapes = (y.shape if own[0].shape == x.shape else (len(own[0]), *y.shape[1:]) for y in wanted)
        types = [jax.ShapeDtypeStruct(shape, y.dtype) for shape, y in zip(shapes, wanted, strict=True)]
        return tuple(
            jax.ffi.ffi_call(kernels().target, types)(launch._replace(operands=own).all_sizes(), *own)
        )

    # XLA cannot split a custom call, and would have every device compute all examples.
    mesh = jax.typeof(x).sharding.mesh
    if set(mesh.axis_types) != {AxisType.Auto} or x.ndim == launch.rank or len(x) % mesh.size:
        return run(*operands)
    rows = PartitionSpec(mesh.axis_names)
    specs = tuple(rows if place < launch.with_examples else PartitionSpec() for place in range(len(operands)))
    return jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)(*operands)


def _lowered_for_cpu(context: Any, *values: Any, **parameters: Any) -> Any:
    is_split_by_hand = any(any(x.sharding.spec) for x in context.avals_in)  # on a mesh with explicit axes
    portable = context.module_context.lowering_parameters.for_export or is_split_by_hand
    return mlir.lower_fun(_in_xla if portable else _natively)(context, *values, **parameters)


def _batched(arrays: Sequence[Array], axes: Sequence[Any], *, launch: Launch, in_xla: _InXla) -> Any:
    """More examples are still one call. Anything else, such as several weights, is left to XLA."""
    mapped, more = [*zip(in_xla.split(arrays)[0], axes, strict=False)], None
    if all((axis is not None) == (place < launch.with_examples) for place, (_, axis) in enumerate(mapped)):
        operands = (x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in mapped)
        more = launch._replace(operands=tuple(operands))
    results = call(more, partial(jax.vmap(in_xla, tuple(axes)), *arrays))
    return results, [0] * len(results)


_kernel = Primitive("qjax_kernel")
_kernel.multiple_results = True
_kernel.def_impl(_in_xla)
_kernel.def_abstract_eval(lambda *_, in_xla, **__: [result.aval for result in in_xla.jaxpr.outvars])
mlir.register_lowering(_kernel, mlir.lower_fun(_in_xla))
mlir.register_lowering(_kernel, _lowered_for_cpu, platform="cpu")
batching.primitive_batchers[_kernel] = _batched
