"""A model as its user would ship it: quantized for a target, saved, and opened in that target's runtime.

The runtimes are called directly, so that no option or conversion of the package stands in between.
"""

import jax
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import qjax


def in_qjax(path, inputs, outputs):
    return jax.tree.leaves(qjax.load(path)(inputs))


def in_a_default_session(path, inputs, outputs):
    return onnxruntime.InferenceSession(path).run(list(outputs), inputs)


def in_reference_kernels(path, inputs, outputs):
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    results = interpreter.get_signature_runner()(**inputs)
    return [results[name] for name in outputs]


RUNTIMES = {
    "generic": ("model.safetensors", in_qjax),
    "onnxruntime": ("model.onnx", in_a_default_session),
    "litert": ("model.tflite", in_reference_kernels),
}


class Deployed:
    def __init__(self, sim, folder):
        name, self.runtime = RUNTIMES[sim.plan.target.name]
        self.sim, self.integer, self.path = sim, qjax.lower(sim), folder / name
        qjax.save(self.integer, self.path)

    def step(self, output=0):
        return float(self.integer.qparams[self.sim.outputs[output]].scale)

    def __call__(self, *inputs):
        """The runtime's outputs, which must be the simulation's: to within a step, if a node is in float."""
        results = self.runtime(self.path, dict(zip(self.sim.inputs, inputs, strict=True)), self.sim.outputs)
        simulated = jax.tree.leaves(self.sim(*inputs))
        for index, (ours, theirs) in enumerate(zip(simulated, results, strict=True)):
            allowed = 1.01 * self.step(index) if self.integer.float_ops else 0
            np.testing.assert_allclose(theirs, ours, rtol=0, atol=allowed, equal_nan=False, strict=True)
        return np.asarray(results[0]) if len(results) == 1 else [np.asarray(y) for y in results]
