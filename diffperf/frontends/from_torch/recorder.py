"""Runs each ATen operator on meta tensors, and adds it to a graph. It sits below autograd."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from diffperf.errors import InputError
from diffperf.frontends.from_torch import operators
from diffperf.frontends.from_torch.operators import Call
from diffperf.frontends.from_torch.scopes import Scopes
from diffperf.frontends.from_torch.values import KnownValues, flat_tensors, map_tensors
from diffperf.frontends.graph import Buffer, Graph, Streamed, Value

_META = torch.device("meta")
_ONE_PRECISION = ("mm", "bmm", "addmm", "baddbmm", "convolution")
"""The operators whose operands must all have the same dtype."""
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recorder(TorchDispatchMode):
    """Every tensor of the trace is a meta tensor, whose storage maps to its latest buffer."""

    supports_higher_order_operators = True  # Only so that the error can name them.

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph([], [], set())
        self.scopes = Scopes()
        self.is_paused = False
        self.zeros_are_state = False
        """Whether new zeros stand for an optimiser's state, which later steps find in memory."""
        self.stand_ins: dict[Tensor, Tensor] = {}
        """The meta tensor that takes the place of each of the caller's tensors."""
        self._buffers: dict[torch.UntypedStorage, Buffer] = {}
        self._values = KnownValues()

    def buffer(self, tensor: Tensor) -> Buffer | None:
        """What a tensor of the trace holds now. None for any other tensor."""
        try:
            return self._buffers.get(tensor.untyped_storage())
        except (NotImplementedError, RuntimeError):  # It has no storage.
            return None

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A meta tensor in place of one of the caller's. The trace's own tensors pass through."""
        if tensor in self.stand_ins:
            return self.stand_ins[tensor]
        if isinstance(tensor, nn.parameter.UninitializedTensorMixin):
            raise InputError("a lazy module has no shapes yet; call it once before tracing it")
        wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            kind = type(tensor).__name__ if wrapper else "sparse, nested or quantised tensor"
            raise InputError(f"trace takes plain dense tensors, not a {kind}")
        if self.buffer(tensor) or torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
            return tensor
        with self.paused(), torch.no_grad():
            made = torch.empty_like(tensor, device=_META, requires_grad=tensor.requires_grad)
            if isinstance(tensor, nn.Parameter):
                made = nn.Parameter(made, tensor.requires_grad)
                vars(made).update(vars(tensor))
            elif not tensor.is_meta:
                self._values.set(made, tensor)
        self._add_argument(made)
        self.stand_ins[tensor] = made
        return made

    def content(self, tensor: Tensor, asker: str) -> Tensor:
        """The values in a tensor, on the CPU."""
        if not self._values.knows(tensor):
            raise self._needs_values(asker)
        self.graph.results.add(self._buffers[tensor.untyped_storage()])
        with self.paused(), torch.no_grad():
            return self._values.get(tensor)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the tracer's own use of tensors, which is neither recorded nor given stand-ins."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or func.namespace == "profiler":
            return func(*args, **kwargs)
        if func.namespace == "higher_order":
            raise InputError(
                f"cannot trace the higher-order operator {func.name()}{self._where()}; write the "
                "branch or loop in Python"
            )
        # Without autograd, as under inference_mode, operators such as `linear` arrive whole.
        has_kernel, keys = func.has_kernel_for_dispatch_key, torch.DispatchKey
        if has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU):
            with self:
                return func.decompose(*args, **kwargs)
        with self.paused():
            args, kwargs = map_tensors(self.stand_in, (args, kwargs))
            if any(each.name == "device" and each.kwarg_only for each in _schema(func)):
                kwargs = kwargs | {"device": _META, "pin_memory": None}
            result = self._run(func, args, kwargs)
            self._record(func, args, kwargs, result)
        return result

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        needs_values = _NEEDS_VALUES.intersection(op.tags)
        inputs = flat_tensors((args, kwargs))
        if needs_values and all(map(self._values.knows, inputs)):
            result = self._values.compute(op, args, kwargs)
            if not flat_tensors(result):  # The host reads it.
                self.graph.results.update(filter(None, map(self.buffer, inputs)))
            return map_tensors(lambda tensor: torch.empty_like(tensor, device=_META), result)
        if op is torch.ops.aten.index.Tensor:
            args = args[0], map_tensors(self._known_mask, args[1])
        try:
            return op(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            name, cause = str(op.overloadpacket), str(error).strip().partition("\n")[0]
            missing = isinstance(error, NotImplementedError) or "fake impl" in cause
            if needs_values and (missing or "meta" in cause.lower() or "output_size" in cause):
                raise self._needs_values(name) from None
            if missing:
                raise InputError(
                    f"cannot trace {name}{self._where()}: it has no meta kernel to give its "
                    "output's shape; add one with torch.library.register_fake"
                ) from error
            raise InputError(f"{name}{self._where()} refused its inputs: {cause}") from error

    def _known_mask(self, index: Tensor) -> Tensor:
        """A boolean index with its values, which give the result's shape."""
        known = index.dtype == torch.bool and self._values.knows(index)
        return self._values.get(index) if known else index

    def _where(self) -> str:
        return f" in {self.scopes.current}" if self.scopes.current else ""

    def _needs_values(self, name: str) -> InputError:
        return InputError(
            f"{name}{self._where()} needs a tensor's values, and a trace has only shapes; pass "
            "masks and indices as CPU tensors, trace one step of a loop such as generate, and "
            "route experts with fixed shapes (in transformers, experts_implementation='grouped_mm')"
        )

    def _add_argument(self, tensor: Tensor) -> None:
        buffer = self._buffers[tensor.untyped_storage()] = Buffer(tensor.untyped_storage().nbytes())
        self.graph.arguments.append(buffer)

    def _read(self, tensor: Tensor) -> Value:
        buffer, size = self._buffers[tensor.untyped_storage()], _distinct_bytes(tensor)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return Value(buffer, min(size, buffer.bytes), None if size >= buffer.bytes else hash(place))

    def _write(self, tensor: Tensor) -> Buffer:
        storage = tensor.untyped_storage()
        old = self._buffers.get(storage)
        self._buffers[storage] = Buffer(storage.nbytes(), old and old.allocation)
        return self._buffers[storage]

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        schema = _schema(op)
        arguments = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        written = (each for each in schema if each.alias_info and each.alias_info.is_write)
        updated = flat_tensors([arguments.get(each.name) for each in written])
        created = [tensor for tensor in flat_tensors(result) if not self.buffer(tensor)]
        outputs = created if torch.Tag.inplace_view in op.tags else [*updated, *created]
        name = _plain_name(op)
        read = flat_tensors([x for key, x in arguments.items() if key != "out"])
        if name in operators.IGNORES_FIRST_INPUT and args and torch.is_tensor(args[0]):
            read = read[1:]
        call = Call(op, name, arguments, read, outputs)

        is_state = self.zeros_are_state and name == "zeros_like"
        cheap = not is_state
        if is_state:
            self._add_argument(result)
        elif any(tensor.numel() for tensor in outputs) or (op.namespace != "aten" and read):
            cheap = self._add_nodes(call, updated)
        else:  # A view, or a result with no elements.
            for tensor in created:
                self._write(tensor)
        if outputs:
            seeded = arguments.get("generator") is not None
            self._values.follow(op, args, kwargs, outputs, cheap and not seeded)

    def _add_nodes(self, call: Call, updated: list[Tensor]) -> bool:
        """Add a call to the graph, and say whether it is cheap and safe to run on the CPU."""
        inputs = [self._read(tensor) for tensor in call.inputs]
        target = self._read(updated[0]) if len(updated) == 1 else None
        nodes = operators.translate(call, inputs, [self._write(x) for x in call.outputs])
        # A GPU refuses this, but meta kernels do not, and either precision would be a guess.
        mixed = {x.dtype for x in call.inputs if x.is_floating_point() and x.element_size() > 1}
        if call.name in _ONE_PRECISION and len(mixed) > 1:
            raise InputError(
                f"{call.name}{self._where()} mixes {' and '.join(sorted(map(str, mixed)))}; cast "
                "the inputs to the weights' dtype, or trace under torch.autocast('cpu', dtype)"
            )
        last = nodes[-1]
        if target and target.buffer:
            scatters = call.name in operators.SCATTERS
            part = operators.scattered_bytes(call) if scatters else target.bytes
            if part < target.buffer.bytes:  # The rest of the buffer stays as it is.
                others = inputs[1:] if scatters else last.inputs
                last.inputs = [Value(target.buffer, 0.0), *others]
                if isinstance(last.work, Streamed):
                    last.work = Streamed(last.work.flops, joins_readers=False, written=part)
        scalars = all(tensor.ndim == 0 for tensor in (*call.inputs, *call.outputs))
        if (
            scalars
            and isinstance(last.work, Streamed)
            and all(map(self._values.knows, call.inputs))
        ):
            last.work = None  # The host does this, as it counts an optimiser's steps.
        for node in nodes:
            node.scope = self.scopes.current
            # PyTorch runs a product that nothing reads, and its FLOP counter counts it.
            node.has_effect = bool(node.matmul_flops or node.gap)
        self.graph.nodes.extend(nodes)
        return call.op.namespace == "aten" and not any(node.matmul_flops for node in nodes)


def _schema(op: Any) -> list[Any]:
    return op._schema.arguments


def _plain_name(op: Any) -> str:
    """An operator's name without the marks of an update in place or of a Python operator."""
    name = op.overloadpacket.__name__
    name = name.strip("_").removeprefix("i") if name.endswith("__") else name.removesuffix("_")
    return f"bitwise_{name}" if name in ("and", "or", "xor") else name


def _distinct_bytes(tensor: Tensor) -> int:
    """The bytes that a tensor covers. An axis that is broadcast adds nothing."""
    sizes = (
        n if step or not n else 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return math.prod(sizes) * tensor.element_size()
