"""Finds the calls of `jax.nn.dot_product_attention`, and makes each one fused kernel.

Without cuDNN that function leaves no primitive of its own, only two products and a softmax. They
are known by their tracebacks, which JAX keeps through `grad`, `vmap`, `scan` and `checkpoint`.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal, jaxprs_in_params

from diffperf.frontends import costs
from diffperf.frontends.costs import AttentionShape
from diffperf.frontends.from_jax import primitives
from diffperf.frontends.from_jax.equations import Equation
from diffperf.frontends.graph import Buffer, Node

_FUNCTION = "_dot_product_attention_xla"
_SCORES, _OUTPUT = "BTNH,BSNH->BNTS", "BNTS,BSNH->BTNH"
"""The scopes that `einsum` gives to the two products and to their gradients."""


def callers(eqn: Any) -> frozenset[str] | None:
    """The functions on the stack when an equation was made, if that was within attention.

    Otherwise it is None, or empty if no equation inside this one can be attention's either.
    """
    traceback = eqn.source_info.traceback
    names = frozenset(code.co_name for code in traceback.raw_frames()[0]) if traceback else ()
    if _FUNCTION in names:
        return frozenset(names)
    # JAX traces a helper such as `jnp.where` once, so its body has its first caller's traceback.
    files = (str(body.debug_info.func_filename) for body in jaxprs_in_params(eqn.params))
    helper = eqn.primitive.name == "jit" and any("/jax/_src/numpy/" in _posix(f) for f in files)
    return frozenset() if helper else None


def _posix(path: str) -> str:
    return path.replace("\\", "/")


class _Facts(NamedTuple):
    """What a mask, the scores, or anything computed from them says about their attention."""

    sizes: AttentionShape | None = None
    causal: bool | None = None
    left: int | None = None
    """How many earlier keys a query's window holds."""
    right: int | None = None
    """How many later keys it holds."""

    def shape(self) -> AttentionShape | None:
        ahead = 0 if self.causal else self.right or 0
        window = 0 if self.left is None else self.left + 1 + ahead
        return self.sizes and self.sizes._replace(causal=bool(self.causal), window=window)


def _merged(facts: Iterable[_Facts]) -> _Facts:
    """For each field, the first value that is known."""
    columns = zip(_Facts(), *facts, strict=True)
    return _Facts(*(next((x for x in column if x is not None), None) for column in columns))


class _Part(NamedTuple):
    """A node of an attention."""

    equation: Equation
    product: str | None
    """`_SCORES` or `_OUTPUT`, if it is that product or one of its gradients."""
    backward: bool
    facts: _Facts


class Recogniser:
    """Holds what one trace has shown of its attentions.

    Facts follow the data, since JAX moves masks out of loops, and a backward pass has a loop of
    its own.
    """

    def __init__(self) -> None:
        self._parts: dict[Node, _Part] = {}
        self._facts: dict[Buffer | None, _Facts] = {}

    def add(
        self, node: Node, eqn: Any, equation: Equation, names: frozenset[str], stack: str
    ) -> None:
        """Note a node that was made within attention, by the functions `names`."""
        # The innermost transformation decides: a checkpoint's recomputation is a forward pass.
        backward = stack.rfind("transpose(") > stack.rfind("rematted_computation")
        product, own = None, _Facts()
        if node.name == "dot_general":
            product = _SCORES if stack.rfind(_SCORES) > stack.rfind(_OUTPUT) else _OUTPUT
            if product == _SCORES and not backward:
                own = _Facts(sizes=_shape(equation))
        elif "_get_causal_mask" in names:
            own = _Facts(causal=True)
        elif "_get_window_mask" in names and isinstance(eqn.invars[-1], Literal):
            reach = int(eqn.invars[-1].val)
            own = {"add": _Facts(left=reach), "sub": _Facts(right=reach)}.get(node.name, own)
        facts = _merged([own, *(self._facts[read] for read in node.reads if read in self._facts)])
        self._facts |= dict.fromkeys(node.outputs, own if product else facts)
        self._parts[node] = _Part(equation, product, backward, facts)

    def follow(self, source: Buffer | None, target: Buffer | None) -> None:
        """Carry what is known of a buffer into a loop's body, or out of it."""
        if source in self._facts:
            self._facts[target] = self._facts[source]

    def fuse(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes, with one in place of those of each pass of attention."""
        return [node for run in self._runs(nodes) for node in self._fused(run)]

    def _runs(self, nodes: Sequence[Node]) -> Iterator[list[Node]]:
        """The nodes in runs: one for each pass of attention, and one for each other node.

        A pass ends where the direction changes, or where its first product follows its last.
        """
        run: list[Node] = []
        ended = False
        for node in nodes:
            part, before = self._parts.get(node), self._parts.get(run[-1]) if run else None
            first = _OUTPUT if part and part.backward else _SCORES
            same = part and before and part.backward == before.backward
            if run and (not same or (ended and part and part.product == first)):
                yield run
                run, ended = [], False
            run.append(node)
            ended |= part is not None and part.product not in (None, first)
        if run:
            yield run

    def _fused(self, run: list[Node]) -> list[Node]:
        """One node for a pass of attention. Any other run stays as it is."""
        if run[0] not in self._parts:
            return run
        products = [node for node in run if self._parts[node].product]
        parts = [self._parts[node] for node in products]
        backward = self._parts[run[0]].backward
        shape = _merged(self._parts[node].facts for node in run).shape() if products else None
        usual = backward or [part.product for part in parts] in ([_SCORES], [_SCORES, _OUTPUT])
        if products and not (shape and usual):  # Forward-mode derivatives have no fused kernel.
            return run

        outputs = [buffer for node in run for buffer in node.outputs]
        own = set(outputs)
        inputs = [value for node in run for value in node.inputs if value.buffer not in own]
        name = "attention_backward" if backward else "attention"
        fused = Node(name, None, inputs, outputs, _outer_scope((products or run)[0].scope))
        fused.matmul_flops = sum(node.matmul_flops for node in products)
        # The scores never reach memory. What follows the last product is the size of its output.
        last = _SCORES if backward else _OUTPUT
        ends = [node for node, part in zip(products, parts, strict=True) if part.product == last]
        kept = set(run[run.index(ends[0]) :] if ends else ())
        if backward and shape:
            kept.update(node for node in products if not _gives_scores(self._parts[node], shape))
        for buffer in (buffer for node in run if node not in kept for buffer in node.outputs):
            buffer.bytes = 0.0
        # Any other run is a mask or recomputed scores, which the kernel works out by itself.
        if shape and (backward or ends):
            # `vmap` may add to the batch of some products alone, as in a Jacobian.
            times = 2 * max(node.matmul_flops for node in products) / shape.matmul_flops(False)
            fused.work = costs.attention(shape._replace(batch=shape.batch * times), backward)
        return [fused]


def _shape(scores: Equation) -> AttentionShape:
    """From the product of queries [..., T, K, G, H] and keys [..., S, K, H]."""
    query, key = (aval.shape for aval in scores.in_avals)
    contracted, batched = scores.params["dimension_numbers"]
    free_query, free_key = (
        [size for axis, size in enumerate(shape) if axis not in (*contracted[i], *batched[i])]
        for i, shape in enumerate((query, key))
    )
    *sequences, kv_heads = (query[axis] for axis in batched[0])
    return AttentionShape(
        batch=math.prod([*sequences, *free_query[:-2], *free_key[:-1]]),
        q_len=free_query[-2],
        kv_len=free_key[-1],
        heads=kv_heads * free_query[-1],
        kv_heads=kv_heads,
        head_dim=query[contracted[0][0]],
        dtype=primitives.product_dtype(scores) or "fp32",
    )


def _gives_scores(part: _Part, shape: AttentionShape) -> bool:
    """Whether a product of the backward pass is the one that sums over a head's width."""
    (contracted, _), _ = part.equation.params["dimension_numbers"]
    return [part.equation.in_avals[0].shape[axis] for axis in contracted] == [shape.head_dim]


def _outer_scope(scope: str) -> str:
    """A product's scope without its last part, which attention itself added."""
    return scope.rpartition("/")[0]
