"""What a target lists, and what its runtime's writer can write."""

from dataclasses import dataclass, replace
from importlib import import_module

import numpy as np
import pytest

import qjax
from qjax.graph.op import OPS, FloatOp, ForwardingOp
from qjax.importers.builder import Builder
from qjax.targets import TARGETS

RUNTIME_TARGETS = [target for target in TARGETS.values() if target.runtime and not target.weights_only]
# These have an integer form of their own, which no runtime reproduces.
LEFT_IN_FLOAT = {"batch_norm", "divide", "layer_norm", "lookup", "rms_norm", "rotary", "top_softmax"}


@pytest.mark.parametrize("target", RUNTIME_TARGETS, ids=repr)
def test_the_listed_kinds_are_those_with_an_emitter_and_an_integer_form(target):
    emitters = import_module(target.runtime.writer.partition(":")[0]).EMITTERS
    on_codes = {kind for kind in emitters if not issubclass(OPS[kind], FloatOp)}
    assert target.integer_kinds == on_codes - LEFT_IN_FLOAT | {"carry", "last"}  # which are unrolled
    assert target.forms.keys() | target.rescalers.keys() <= target.integer_kinds


def test_an_op_that_is_not_listed_stays_in_float(monkeypatch):
    monkeypatch.setitem(OPS, "mirror", None)  # so that it is taken out again

    @dataclass(frozen=True)
    class Mirror(ForwardingOp):
        kind = "mirror"

        def apply(self, x):
            return x[:, ::-1]

    builder, x = Builder(), np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
    model = builder.build(builder.add(Mirror(), builder.input("x", (None, 4)), name="mirror"))

    def reasons(target):
        return qjax.quantize(model, qjax.Recipe(target=target, ranges="minmax"), x).plan.float_ops

    assert reasons("generic") == reasons(replace(TARGETS["generic"], name="own")) == {}
    for name in (target.name for target in RUNTIME_TARGETS):
        assert reasons(name) == {"mirror": f"mirror has no integer form in the {name} target"}
