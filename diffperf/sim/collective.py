"""Communication between GPUs."""

from jax import Array
from jax.typing import ArrayLike

from diffperf.workload import Names, Workload, code, dtype_code, require, size

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
BACKENDS = ("nccl", "custom")
ALGORITHMS = ("auto", "ring", "tree", "switch", "direct", "one_shot", "two_shot")
"""`Result.mapping["algorithm"]` is a place in this. Ring, tree and switch can be forced."""
PROTOCOLS = ("auto", "ll", "ll128", "simple")
"""`Result.mapping["protocol"]` is a place in this."""

_FORCED = ALGORITHMS[: ALGORITHMS.index("direct")]


class Collective(Workload):
    """One collective among `gpus` GPUs. Every argument may be an array.

    `bytes` is the size that nccl-tests prints: one rank's full buffer. `gpus_per_node` is how
    many of the group's GPUs share a link domain; 0 packs them as tightly as the hardware
    allows. `stride` is the distance between the group's ranks in the cluster, so that a group
    with `stride=8` on 8-GPU nodes crosses the network at every hop. `backend="custom"` is the
    low-latency all-reduce of serving stacks, which leaves to NCCL whatever NCCL does faster.

    The fastest algorithm and protocol are used unless `algorithm` (ring, tree, switch) or
    `protocol` (ll, ll128, simple) forces one. `dtype` matters only to reductions of types
    narrower than 16 bits, which take longer and which the switch does not do.
    """

    op_code: Array
    bytes: Array
    gpus: Array
    gpus_per_node: Array
    stride: Array
    backend_code: Array
    dtype_code: Array
    algorithm_code: Array
    protocol_code: Array

    def __init__(
        self,
        op: Names,
        bytes: ArrayLike,
        gpus: ArrayLike,
        dtype: Names = "bf16",
        *,
        gpus_per_node: ArrayLike = 0,
        stride: ArrayLike = 1,
        backend: Names = "nccl",
        algorithm: Names = "auto",
        protocol: Names = "auto",
    ):
        self._set(
            op_code=code("collective", op, COLLECTIVES),
            bytes=size("bytes", bytes),
            gpus=size("gpus", gpus),
            gpus_per_node=size("gpus_per_node", gpus_per_node, zero=True),
            stride=size("stride", stride),
            backend_code=code("backend", backend, BACKENDS),
            dtype_code=dtype_code(dtype),
            algorithm_code=code("algorithm", algorithm, _FORCED),
            protocol_code=code("protocol", protocol, PROTOCOLS),
        )
        require(self.gpus >= 1, "gpus must be at least 1")
        require(self.stride >= 1, "stride must be at least 1")
        require(
            (self.op_code < COLLECTIVES.index("all_to_all"))
            | (self.algorithm_code + self.protocol_code == 0),
            "all_to_all and send_recv go straight to their peers; drop algorithm and protocol",
        )
        require(
            (self.algorithm_code != ALGORITHMS.index("tree"))
            | (self.op_code == COLLECTIVES.index("all_reduce")),
            "only all_reduce has a tree algorithm; use ring, switch or auto",
        )
        require(
            (self.algorithm_code != ALGORITHMS.index("switch"))
            | (self.protocol_code == PROTOCOLS.index("auto"))
            | (self.protocol_code == PROTOCOLS.index("simple")),
            "the switch algorithm has only the simple protocol; drop protocol",
        )
