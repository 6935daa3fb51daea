"""A jaxpr as a flat graph: calls inlined, views resolved, and dead code dropped."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import Literal, jaxprs_in_params

from diffperf.frontends.from_jax import attention, primitives
from diffperf.frontends.from_jax.equations import Equation, Mesh, elements, nbytes
from diffperf.frontends.graph import (
    Buffer,
    Graph,
    Nested,
    Node,
    Streamed,
    Value,
    without_dead_code,
    words,
)

_CALLS = words(
    """jit pjit call closed_call core_call eval_jaxpr custom_jvp_call custom_vjp_call remat2
    checkpoint composite shard_map"""
)
_ALIASES = words(
    """reshape squeeze expand_dims copy stop_gradient name optimization_barrier device_put
    sharding_constraint reshard mesh_cast layout_constraint bitcast_convert_type pvary preduced
    reduced_vary_cast_p vary_unreduced_cast_p random_wrap random_unwrap random_clone stage
    to_edtype from_edtype relayout"""
)
"""Each output is the input in the same place, under another name or shape."""
_VIEWS = words("transpose broadcast_in_dim slice dynamic_slice rev split unstack tile")
"""Each output is the first input under other indices, which its readers work out."""
_CONSTANTS = words("iota axis_index empty empty2 create_token after_all")
_CONTROL_FLOW = words("scan while cond")


def record(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Graph, list[str]]:
    """The graph of `fn(*args, **kwargs)`, and what was assumed of the function as a whole."""
    jaxpr, _, _ = eqx.filter_make_jaxpr(fn)(*args, **kwargs)
    flattener = _Flattener()
    graph, _ = flattener.flatten(jaxpr, _Place({}))
    if flattener.unsharded and (
        _spans_devices(jaxpr) or any(map(_is_distributed, jax.tree.leaves((args, kwargs))))
    ):
        return graph, [
            "products outside shard_map: not partitioned, so costed at their global size"
        ]
    return graph, []


@dataclasses.dataclass(frozen=True)
class _Place:
    """What the calls around an equation say about it."""

    mesh: Mesh
    scope: str = ""
    """From `jax.named_scope`, within the innermost loop."""
    stack: str = ""
    """The scopes and transformations, from the outermost function on."""
    callers: frozenset[str] | None = None
    """What `attention.callers` gave for an enclosing call, which then holds for all inside it."""


class _Flattener:
    """Turns the jaxprs of one trace into graphs."""

    def __init__(self) -> None:
        self.unsharded = False
        """Whether some product is outside every `shard_map`."""
        self._arguments: set[Buffer] = set()
        self._products: set[Buffer] = set()
        self._attention = attention.Recogniser()

    def flatten(
        self, jaxpr: Any, place: _Place, operands: Sequence[Value] = ()
    ) -> tuple[Graph, list[Buffer | None]]:
        """The work that a jaxpr's results and effects need, and the buffer of each result.

        The body of a loop or a branch is given the `operands` that its arguments come from.
        """
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        graph = Graph([], [], set())
        arguments = [self._argument(var, graph) for var in jaxpr.invars]
        for outer, inner in zip(operands, arguments, strict=False):
            self._attention.follow(outer.buffer, inner.buffer)
        returned = self._inline(jaxpr, arguments, place, graph)
        nodes = self._attention.fuse(graph.nodes)
        results = []
        for value, var in zip(returned, jaxpr.outvars, strict=True):
            if self._needs_copy(value, var):
                nodes.append(Node("copy", Streamed(0), [value], [Buffer(nbytes(var.aval))]))
                value = value._replace(buffer=nodes[-1].outputs[0])
            results.append(value.buffer)
        graph.results.update(filter(None, results))
        return graph._replace(nodes=without_dead_code(nodes, graph.results)), results

    def _argument(self, var: Any, graph: Graph) -> Value:
        buffer = Buffer(nbytes(var.aval))
        graph.arguments.append(buffer)
        self._arguments.add(buffer)
        return Value(buffer, buffer.bytes)

    def _needs_copy(self, value: Value, var: Any) -> bool:
        """A view that is returned must be written out, but a product writes in any layout."""
        if value.buffer is None:
            return elements(var.aval) > 1
        relaid = value.buffer in self._products and nbytes(var.aval) == value.buffer.bytes
        return value.view is not None and not relaid and value.buffer.bytes > 0

    def _inline(
        self, jaxpr: Any, arguments: Sequence[Value], place: _Place, graph: Graph
    ) -> list[Value]:
        values = {var: self._argument(var, graph) for var in jaxpr.constvars}
        for var, value in zip(jaxpr.invars, arguments, strict=True):
            values[var] = value._replace(bytes=min(value.bytes, nbytes(var.aval)))

        def read(var: Any) -> Value:
            return Value(None, 0.0) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            name, inputs = eqn.primitive.name, [read(var) for var in eqn.invars]
            avals = [var.aval for var in eqn.outvars]
            empty = avals and not any(map(elements, avals)) and not eqn.effects
            if name in _CALLS:
                body = next(iter(jaxprs_in_params(eqn.params)))
                outputs = self._inline(body, inputs, _inside(eqn, place), graph)
            elif name in _ALIASES or name.endswith("_done"):
                outputs = inputs[: len(avals)]
            elif name in _CONSTANTS or empty:
                outputs = [Value(None, 0.0)] * len(avals)
            elif name in _VIEWS:
                outputs = [_view(eqn, inputs[0], var) for var in eqn.outvars]
            else:
                graph.nodes.append(self._node(eqn, inputs, _inside(eqn, place)))
                outputs = [Value(buffer, buffer.bytes) for buffer in graph.nodes[-1].outputs]
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _node(self, eqn: Any, inputs: list[Value], place: _Place) -> Node:
        in_avals, out_avals = ([var.aval for var in side] for side in (eqn.invars, eqn.outvars))
        equation = Equation(eqn.primitive.name, eqn.params, in_avals, out_avals, place.mesh)
        if equation.name in _CONTROL_FLOW:
            node = self._control_flow(equation, inputs, dataclasses.replace(place, scope=""))
        else:
            node = primitives.translate(equation, inputs, self._arguments)
        node.scope = place.scope
        # Using a mesh axis counts as an effect, but an unused collective is still dropped.
        node.has_effect = any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)
        if equation.name in primitives.PRODUCTS:
            self._products.update(node.outputs)
            self.unsharded |= not place.mesh
        if place.callers:
            self._attention.add(node, eqn, equation, place.callers, place.stack)
        return node

    def _control_flow(self, eqn: Equation, inputs: list[Value], place: _Place) -> Node:
        node = Node(eqn.name, None, inputs, [Buffer(nbytes(aval)) for aval in eqn.out_avals])
        if eqn.name == "cond":
            jaxprs, operands, repeat = eqn.params["branches"], inputs[1:], 1
            node.gap = "cond: the branch is unknown, so the largest counts"
        elif eqn.name == "while":
            operands = inputs[eqn.params["cond_nconsts"] :]
            jaxprs, repeat = [eqn.params["body_jaxpr"]], 1
            node.gap = "while: the trip count is unknown, so its body counts once"
        else:
            jaxprs, operands, repeat = [eqn.params["jaxpr"]], inputs, eqn.params["length"]
        bodies = [self.flatten(jaxpr, place, operands) for jaxpr in jaxprs]
        node.work = Nested([graph for graph, _ in bodies], repeat)
        for _, results in bodies:
            for output, result in zip(node.outputs, results, strict=True):
                self._attention.follow(result, output)
                if result and not result.bytes:  # Fused attention keeps no scores to return.
                    output.bytes = 0.0
        return node


def _inside(eqn: Any, outer: _Place) -> _Place:
    own = str(eqn.source_info.name_stack)
    return _Place(
        mesh=dict(eqn.params["mesh"].shape) if eqn.primitive.name == "shard_map" else outer.mesh,
        scope="/".join(filter(None, [outer.scope, own])),
        stack=f"{outer.stack}/{own}",
        callers=attention.callers(eqn) if outer.callers is None else outer.callers,
    )


def _view(eqn: Any, source: Value, var: Any) -> Value:
    only_adds_axes = eqn.primitive.name == "broadcast_in_dim" and (
        elements(var.aval) == elements(eqn.invars[0].aval)
    )
    if only_adds_axes:
        return source
    return Value(source.buffer, min(source.bytes, nbytes(var.aval)), id(var))


def _spans_devices(jaxpr: Any) -> bool:
    """Whether a jaxpr holds a mesh or a sharding of more than one device."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        settings = jax.tree.leaves(list(eqn.params.values()))
        if any(map(_is_distributed, settings)) or any(
            map(_spans_devices, jaxprs_in_params(eqn.params))
        ):
            return True
    return False


def _is_distributed(item: Any) -> bool:
    """Whether a mesh, a sharding or an array has more than one device."""
    if isinstance(item, jax.sharding.Mesh | jax.sharding.AbstractMesh):
        return item.size > 1
    return getattr(getattr(item, "sharding", item), "num_devices", 1) > 1
