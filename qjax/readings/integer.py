"""`IntegerModel`: integer tensors, run by jitted kernels."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax import sharding
from qjax.devices import check_devices
from qjax.errors import QjaxError
from qjax.graph.graph import Graph, Node
from qjax.graph.interpreter import interpret
from qjax.graph.shapes import Specs, specs_of
from qjax.graph.target import Constants
from qjax.programs import StaticNeeded, program
from qjax.readings import encoding
from qjax.readings.dynamic import execute_dynamic
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.execute import execute_float, execute_integer
from qjax.readings.float_weights import float_weights
from qjax.readings.model import is_float
from qjax.readings.plan import Plan, by_width
from qjax.readings.reading import Reading, Tensors, bind, over_batch, over_steps, unwrap
from qjax.readings.simulated import SimulatedModel
from qjax.readings.weight_only import execute_on_codes, weight_read_as_codes
from qjax.schemes import QuantParams, scaling, stored_scales
from qjax.schemes.bitstream import packed_size
from qjax.schemes.packed import Packed, unpacked
from qjax.schemes.params import decode
from qjax.schemes.storage_class import StorageClass


@jax.tree_util.register_pytree_node_class
class IntegerModel(Reading):
    """A quantized network as it is deployed, from `lower` or `load`. It is called as every `Reading` is.

    A call takes and returns real values. It takes and returns codes if the recipe had `preserve_type=False`,
    or if the model came from an .onnx file with integer edges. `run_floats` and `run_codes` depend on
    neither.

    Attributes:
        weights: By tensor name, each constant's codes, each bias in units of its accumulator, and floats
            where a tensor is not quantized. Narrow codes that no integer node reads are held packed, and
            `numpy.asarray` unpacks them.
    """

    def __init__(
        self,
        plan: Plan,
        weights: Tensors,
        scales: Tensors,
        zero_points: Tensors,
        constants: dict[str, Constants],
    ) -> None:
        self.plan = plan
        self.weights = weights
        # Those of the tensors in `plan.schemes`. Scales are float32 here, whatever format a file holds
        # them in, and symmetric schemes store no zero point.
        self.scales = scales
        self.zero_points = zero_points
        self.constants = constants  # multipliers, tables and offsets, by node name

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    @property
    def constant_specs(self) -> Specs:
        biases, specs = (
            {node.inputs[2] for node, _ in encoding.biased_nodes(self.plan)},
            specs_of(self.weights),
        )
        return specs | {
            name: jax.ShapeDtypeStruct(spec.shape[:1] if name in biases else spec.shape, np.float32)
            for name, spec in specs.items()
            if name in biases or self.plan.scheme(name)
        }

    @property
    def float_ops(self) -> tuple[str, ...]:
        """The names of the nodes that compute in float."""
        return tuple(self.plan.float_ops)

    @property
    def float_reasons(self) -> dict[str, str]:
        """Why each of `float_ops` has no integer form."""
        return dict(self.plan.float_ops)

    @property
    def float_weights(self) -> tuple[str, ...]:
        """The names of the matrices, kernels and tables that are stored in float."""
        return tuple(float_weights(self.plan, self.weights))

    @property
    def accumulator_bits(self) -> dict[str, int]:
        """The width that each layer's sum needs on the worst input, as `lower` proved it."""
        return dict(self.plan.accumulator_bits)

    @property
    def qparams(self) -> ParamsByTensor:
        """The scale and zero point of each quantized tensor."""
        return {name: self._params(name) for name in (*self.plan.schemes, *self.plan.shared)}

    @property
    def nbytes(self) -> int:
        """The size of all that a saved file holds beside its header, with codes packed."""
        weights = sum(self.weight_bytes(name) for name in self.weights)
        rest = jax.tree.leaves(([parameter_layout(self, name) for name in self.scales], self.constants))
        return weights + sum(math.prod(x.shape) * x.dtype.itemsize for x in rest)

    def weight_bytes(self, tensor: str) -> int:
        scheme, weight = self.plan.scheme(tensor), self.weights[tensor]
        return weight.nbytes if scheme is None else packed_size(weight.size, scheme.bits)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Floats in and out; or codes, if the recipe had `preserve_type=False`."""
        return (self.run_floats if self.plan.preserve_type else self.run_codes)(*args, **kwargs)

    def run_floats(self, /, *args: Any, **kwargs: Any) -> Any:
        """Quantizes the inputs, runs the model, and dequantizes its outputs.

        Args:
            *args: The inputs by position, as real values.
            **kwargs: The inputs by name.

        Returns:
            The output as real values, or a tuple of several.
        """
        return super().__call__(*args, **kwargs)

    def run_codes(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model on codes. Inputs and outputs that are not quantized keep their own type.

        Args:
            *args: The inputs by position, as `qparams[name].quantize(x)` makes them.
            **kwargs: The inputs by name.

        Returns:
            The output's codes, in the `dtype` of its scheme, or a tuple of several.
        """
        return unwrap(self._run_codes(args, kwargs, self.outputs))

    def capture_codes(self, /, *args: Any, **kwargs: Any) -> Tensors:
        """Runs the model on codes, and keeps everything that it computes.

        Args:
            *args: The inputs by position, as for `run_codes`.
            **kwargs: The inputs by name.

        Returns:
            Every input and computed tensor by name: its codes, or its values if it is not quantized.
        """
        names = tuple(self.graph.activations)
        return dict(zip(names, self._run_codes(args, kwargs, names), strict=True))

    def forward(self, inputs: Tensors) -> Tensors:
        return self.real_values(self.execute({name: self._encode(name, x) for name, x in inputs.items()}))

    def real_values(self, stored: Tensors) -> Tensors:
        return _RealValues(self, stored)  # type: ignore[return-value]

    def execute(self, inputs: Tensors) -> Tensors:
        """Every tensor as it is stored, from inputs that are stored likewise."""
        whole = sharding.keep_whole(self)
        return interpret(self.graph.live_nodes, whole.weights | inputs, whole.execute_node)

    def execute_node(self, node: Node, tensors: Mapping[str, Array]) -> Array:
        if node.name in self.plan.integer_nodes:
            read = {name: tensors[name] for name in node.reads if name in tensors}
            constants = self.constants.get(node.name, {})
            with jax.enable_x64(True):
                return execute_integer(self.plan, node, constants, self.zero_points, read, keeps_sums=False)[
                    0
                ]
        real = _RealValues(self, tensors)
        if node.name in self.plan.dynamic:
            weight = node.inputs[1]
            params = self._params(weight) if self.plan.scheme(weight) else None
            return self._encode(
                node.output, execute_dynamic(self.plan, node, real, params, unpacked(tensors[weight]))
            )
        if coded := weight_read_as_codes(self.plan, node, tensors):
            held = self._params(coded), self.zero_points.get(self.plan.owner(coded)), tensors[coded]
            others = (real[name] for name in node.inputs if name != coded)
            return self._encode(node.output, execute_on_codes(node, *held, *others))
        # Codes have the shape of their values, and need no scale to be measured.
        read = {name: (real if name in node.inputs else tensors)[name] for name in node.reads}
        return self._encode(node.output, execute_float(node, read))

    def _run_codes(self, args: Any, kwargs: Any, names: tuple[str, ...]) -> tuple[Array, ...]:
        check_devices(self, args, kwargs)
        inputs = self._bind_codes(self.graph, args, kwargs)
        floats = self.plan.float_ops or any(is_float(x) for x in inputs.values())
        return _execute(self if floats else self._without_floats(), inputs, names)

    def _bind(self, graph: Graph, args: Any, kwargs: Any) -> Tensors:
        return (bind if self.plan.preserve_type else self._bind_codes)(graph, args, kwargs)

    def _zeros(self, batch: int, frame: Mapping[str, Any]) -> Tensors:
        zeros = super()._zeros(batch, frame)
        return (
            zeros if self.plan.preserve_type else {name: self._encode(name, x) for name, x in zeros.items()}
        )

    def _run_steps(self, inputs: Tensors, axes: Mapping[str, int]) -> tuple[tuple[Array, ...], Tensors]:
        """Only codes go round the loop."""
        if not self.plan.preserve_type:
            return over_steps(self.graph, self.execute, inputs, axes)
        codes = {name: self._encode(name, x) for name, x in inputs.items()}
        series, state = over_steps(self.graph, self.execute, codes, axes)
        real = _RealValues(self, dict(zip(self.graph.results, series, strict=True)))
        return tuple(real[name] for name in self.graph.results), dict(_RealValues(self, state))

    def _bind_codes(self, graph: Graph, args: Any, kwargs: Any) -> Tensors:
        quantized = {name: scheme for name in graph.input_names if (scheme := self.plan.scheme(name))}
        inputs = bind(graph, args, kwargs, dict.fromkeys(quantized))
        for name, scheme in quantized.items():
            codes = inputs[name]
            wanted = f"Input {name!r} takes {scheme.dtype} codes from {scheme.qmin} to {scheme.qmax}"
            if not jnp.issubdtype(codes.dtype, jnp.integer):
                raise QjaxError(f"{wanted}, not {codes.dtype}. Make them with qparams[{name!r}].quantize(x).")
            if not isinstance(codes, jax.core.Tracer) and codes.size:
                lowest, highest = np.min(np.asarray(codes)), np.max(np.asarray(codes))
                if lowest < scheme.qmin or highest > scheme.qmax:
                    raise QjaxError(f"{wanted}, but got {lowest} to {highest}.")
            inputs[name] = codes.astype(scheme.dtype)
        return inputs

    def _without_floats(self) -> "IntegerModel":
        """Integer nodes read no scale and no float parameter, so the program need not hold any."""
        nodes = (node for node in self.graph.live_nodes if node.name not in self.plan.integer_nodes)
        read = {*self.outputs, *(name for node in nodes for name in node.reads)}
        weights = {name: w for name, w in self.weights.items() if not is_float(w) or name in read}
        return IntegerModel(self.plan, weights, {}, self.zero_points, self.constants)

    def _params(self, tensor: str) -> QuantParams:
        owner = self.plan.owner(tensor)
        scheme, scale = self.plan.schemes[owner], self.scales[owner]
        if scheme.symmetric:
            zero_point = jnp.full_like(scale, scaling.centre(scheme))
        else:
            zero_point = self.zero_points[owner].astype(jnp.float32)
        # A stand-in's limits are not known here. Decoding takes none, and `_encode` refuses a stand-in.
        return QuantParams.tree_unflatten(scheme, (scale, zero_point, np.zeros(2, np.float32)))

    def _encode(self, tensor: str, x: Array) -> Array:
        if not (scheme := self.plan.scheme(tensor)):
            return x
        if isinstance(scheme, StorageClass):  # an activation on the grid of a constant
            raise StaticNeeded
        return encoding.encode_activation(
            self.plan, tensor, lax.optimization_barrier(self._params(tensor)), x
        )

    def _as_data(self) -> "IntegerModel":
        return IntegerModel(self.plan._as_data(), *self.tree_flatten()[0])

    def __repr__(self) -> str:
        facts = f"{self.plan.target.name}, {self.nbytes:,} bytes, {len(self.float_ops)} float ops"
        return f"IntegerModel({list(self.inputs)} -> {list(self.outputs)}, {facts})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Plan]:
        return (self.weights, self.scales, self.zero_points, self.constants), self.plan

    @classmethod
    def tree_unflatten(cls, plan: Plan, children: tuple[Any, ...]) -> "IntegerModel":
        return cls(plan, *children)


class _RealValues(Mapping[str, Array]):
    """Stored tensors, each dequantized only if it is asked for."""

    def __init__(self, model: IntegerModel, stored: Mapping[str, Array]) -> None:
        self.model, self.stored = model, stored

    def __getitem__(self, name: str) -> Array:
        if self.model.plan.scheme(name) is None:
            return self.stored[name]
        return decode(lax.optimization_barrier(self.model._params(name)), unpacked(self.stored[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


@program(static="names", shared=True)
def _execute(model: IntegerModel, inputs: Tensors, names: tuple[str, ...]) -> tuple[Array, ...]:
    return over_batch(model.graph, model.execute, inputs, names)


def assemble(plan: Plan, qparams: ParamsByTensor, weights: Tensors) -> IntegerModel:
    """An integer model from its codes and the parameters of each tensor in `plan.schemes`."""
    ranges = {name: qparams[name] for name in plan.schemes}
    return IntegerModel(
        plan, *_assemble(SimulatedModel(by_width(plan), {"weights": weights, "ranges": ranges}))
    )


@program(shared=True)
def _assemble(encoded: SimulatedModel) -> tuple[Tensors, Tensors, Tensors, dict[str, Constants]]:
    """`encoded` holds codes in place of float weights."""
    plan, weights, owned = encoded.plan, encoded.params["weights"], encoded.params["ranges"]
    constants = encoding.derive_constants(
        plan, owned | {name: owned[o] for name, o in plan.shared.items()}, weights
    )
    scales = {name: params.scale for name, params in owned.items()}
    return pack_weights(plan, weights), scales, encoding.integer_zero_points(owned), constants


def parameter_layout(model: IntegerModel, tensor: str) -> dict[str, Any]:
    """By kind, the shapes and types in which a file holds a tensor's scales and zero points."""
    if model.graph.is_constant(tensor):
        return stored_scales.layout(model.plan.schemes[tensor], model.scales[tensor].shape)
    held = {"scales": model.scales, "zero_points": model.zero_points}
    return {kind: arrays[tensor] for kind, arrays in held.items() if tensor in arrays}


def pack_weights(plan: Plan, weights: Tensors) -> dict[str, Any]:
    """Packs the weights that are dequantized to be used. Integer kernels need a byte for each code."""
    as_bytes = {
        name for node in plan.graph.live_nodes if node.name in plan.integer_nodes for name in node.inputs
    }
    return weights | {
        name: Packed.of(weights[name], scheme.bits)
        for name, scheme in plan.schemes.items()
        if name in weights and name not in (*as_bytes, *plan.graph.outputs) and scheme.bits < 8
    }
