"""The quantizers that a recipe puts on a model's products, and how a training function meets them."""

from collections import Counter
from math import inf
from typing import NamedTuple

from qjax.errors import QjaxError
from qjax.graph.graph import Graph
from qjax.graph.op import WeightedOp
from qjax.ops.dense import MatMul
from qjax.ranges.task import Task
from qjax.readings.model import infer_specs
from qjax.schemes import Scheme
from qjax.transform.products import Product


class Quantizer(NamedTuple):
    """An activation's is named after its tensor, and a weight's "LAYER:weight"."""

    name: str
    scheme: Scheme
    is_weight: bool = False
    pinned: tuple[float, float] | None = None


class Site(NamedTuple):
    """A layer, or a product of two activations.

    Attributes:
        leaves: the paths of the parameters that a layer's weight is made of, if they are known.
        size: that of the weight; None if there is none.
    """

    node: str
    x: Quantizer | None
    w: Quantizer | None
    leaves: frozenset[str]
    size: int | None


def find_sites(task: Task) -> list[Site]:
    """In the order in which they run."""
    source, plan, specs = task.source.graph, task.plan, infer_specs(task.source)
    placed = {node.name: node for node in plan.graph.live_nodes}

    if caches := sorted(plan.by_token.keys() - plan.dynamic.keys()):
        raise QjaxError(
            f"Training cannot round a cache with scales that are found on each call, as at {caches[0]!r}. "
            "Give `cache` a scheme with one scale per tensor, or leave it out."
        )

    def activation(tensor: str) -> Quantizer | None:
        owner = plan.grid(tensor)
        scheme = plan.scheme(tensor)
        return Quantizer(owner, scheme, pinned=task.pins.get(owner)) if scheme else None

    sites = []
    for node in (node for node in source.live_nodes if isinstance(node.op, WeightedOp | MatMul)):
        x, w = placed[node.name].inputs[:2]
        tokens = plan.dynamic.get(node.name)
        reads = Quantizer(f"{node.name}:tokens", tokens) if tokens else activation(x)
        if weight := next(filter(source.is_constant, node.inputs[:2]), None):
            scheme = plan.scheme(w)
            own = Quantizer(f"{node.name}:weight", scheme, True, task.pins.get(w)) if scheme else None
            sites.append(Site(node.name, reads, own, leaves_of(source, weight), specs[weight].size))
        else:
            sites.append(Site(node.name, reads, activation(w), frozenset(), None))
    return sites


def leaves_of(graph: Graph, constant: str) -> frozenset[str]:
    """The paths of the parameters that a constant is made of, as far as no folding has hidden them."""
    if node := graph.producers.get(constant):
        return frozenset[str]().union(*(leaves_of(graph, name) for name in node.inputs))
    return frozenset(origin.leaf for origin in graph.origins if origin.tensor == constant)


class Matcher:
    """Finds the site of each product in turn. A network that is applied twice meets its sites twice."""

    def __init__(self, sites: list[Site]) -> None:
        self.sites = sites
        self.visits: Counter[str] = Counter()

    def __call__(self, product: Product) -> Site | None:
        size = None if product.w.live else product.w.array.size
        alike = [site for site in self.sites if site.size == size]
        named = [site for site in alike if site.leaves & product.w.leaves]
        candidates = named or [site for site in alike if not site.leaves]
        site = min(candidates, key=lambda site: self.visits[site.node], default=None)
        self.visits.update([site.node] if site else [])
        return site

    @property
    def missed(self) -> list[str]:
        return [site.node for site in self.sites if (site.x or site.w) and not self.visits[site.node]]

    @property
    def surplus(self) -> list[str]:
        """Products of two activations go by order alone, so none may run more often than the layer before."""
        found, allowed = [], max((self.visits[site.node] for site in self.sites if site.size), default=inf)
        for site in self.sites:
            if site.size:
                allowed = self.visits[site.node] or allowed
            elif (site.x or site.w) and self.visits[site.node] > allowed:
                found.append(site.node)
        return found
