import itertools
import json
import re

import numpy as np
import pytest

import qjax
from qjax.importers.builder import Builder
from qjax.methods.mixed_precision import Problem, Term, solve
from qjax.ops.arithmetic import Add
from qjax.ops.dense import Dense
from tests.methods.models import chain, layer, quantized


@pytest.fixture(scope="module")
def branches():
    """The sum of two layers of one size, one of which hardly matters."""
    builder, rng = Builder(), np.random.default_rng(0)
    x = builder.input("x", (None, 16))
    loud, quiet = (
        layer(builder, rng, Dense(), x, (16, 32), name, None, gains=gains)
        for name, gains in [("loud", 1), ("quiet", 0.02)]
    )
    return builder.build(builder.add(Add(), loud, quiet)), chain()[1]


def recipe(method, widths=(2, 4, 6), **budget):
    return qjax.Recipe(ranges="minmax", methods=[{method: {**budget, "widths": widths}}])


def test_the_solver_finds_what_brute_force_does():
    rng, widths = np.random.default_rng(0), (2, 4, 8)
    terms = [Term(3e8, ("a", "x")), Term(1e8, ("b", "x")), Term(2e8, ("c", "y")), Term(7e8, ("y",))]
    for budget in np.linspace(4e9, 4e10, 6):
        losses = {name: 1e-6 * rng.lognormal() * 4.0 ** -np.array(widths) for name in "abcxy"}
        problem = Problem({}, terms, budget)
        every = [dict(zip(losses, chosen, strict=True)) for chosen in itertools.product(widths, repeat=5)]
        total = [sum(losses[name][widths.index(bits)] for name, bits in own.items()) for own in every]
        best = np.argmin(np.where([problem.cost(own) <= budget for own in every], total, np.inf))
        assert solve(problem, losses, widths) == every[best]


@pytest.mark.parametrize("method", ["mixed_precision", "learned_widths"])
def test_bits_go_where_they_matter_in_a_recipe_that_can_be_saved(branches, method):
    model, x = branches
    budget = qjax.lower(quantized(branches, weights="int4")).nbytes
    config = json.loads(json.dumps(qjax.allocate(model, recipe(method, bytes=budget), x).to_config()))
    assert config["overrides"] == {"loud": {"weights": "int6"}, "quiet": {"weights": "int2"}}
    assert config["methods"] == []
    assert qjax.lower(qjax.quantize(model, qjax.Recipe(**config), x)).nbytes == budget


def test_bit_operations_cover_activations_and_spare_edges_and_overrides():
    model, x = chain()
    edges, own = (16 * 32 + 32 * 8) * 8 * 8, {"first": {"ranges": "minmax"}}
    given = recipe("mixed_precision", bit_operations=edges + 32 * 32 * 4 * 4).replace(
        edge_bits=8, overrides=own
    )
    overrides = qjax.allocate(model, given, x).to_config()["overrides"]
    assert overrides == {"first": {"ranges": "minmax", "activations": "uint4"}, "middle": {"weights": "int4"}}


def test_an_impossible_budget_is_refused_with_the_smallest(branches):
    model, x = branches
    with pytest.raises(qjax.QjaxError, match="impossible") as refusal:
        qjax.quantize(model, recipe("mixed_precision", bytes=10), x)
    smallest = int(re.search(r"smallest is (\d+)", str(refusal.value))[1])
    assert qjax.lower(qjax.quantize(model, recipe("mixed_precision", bytes=smallest), x)).nbytes == smallest
    with pytest.raises(qjax.QjaxError, match="impossible"):
        qjax.quantize(model, recipe("mixed_precision", bytes=smallest - 1), x)


@pytest.mark.parametrize("options", [{}, {"bytes": 1, "bit_operations": 1}, {"bytes": 1, "widths": [4, 2]}])
def test_unclear_options_are_refused(options):
    with pytest.raises(qjax.QjaxError, match=r"one budget|ascend"):
        qjax.Recipe(methods=[{"mixed_precision": options}])
