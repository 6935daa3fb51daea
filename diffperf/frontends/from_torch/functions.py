"""Makes PyTorch's functions treat meta tensors as a GPU's. It sits above autograd."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

from diffperf.frontends.from_torch import attention
from diffperf.frontends.from_torch.recorder import Recorder
from diffperf.frontends.from_torch.values import flat_tensors, map_tensors
from diffperf.frontends.graph import words

# CUDA's autocast policy, from the op reference of torch.amp. PyTorch applies none to meta tensors.
_AUTOCAST_DOWN = words(
    """__matmul__ __rmatmul__ addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d einsum gru_cell linalg_multi_dot linear lstm
    lstm_cell matmul mm mv prelu scaled_dot_product_attention"""
)
_AUTOCAST_UP = words(
    """__pow__ __rpow__ __rdiv__ __rtruediv__ acos asin binary_cross_entropy_with_logits cdist cosh
    cosine_similarity cross_entropy cumprod cumsum erfinv exp expm1 group_norm kl_div l1_loss
    layer_norm log log10 log1p log2 log_softmax mse_loss nll_loss norm normalize pow prod reciprocal
    rsqrt sinh smooth_l1_loss softmax softmin softplus sum tan"""
)
_RUN_OTHER_CODE = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_RUN_OTHER_CODE += (F.multi_head_attention_forward,)  # type: ignore[assignment]
"""The mode must stay on inside these: they recompute checkpoints, or call attention."""
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_TO_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class AsOnGpu(TorchFunctionMode):
    """Swaps the caller's tensors for stand-ins, applies autocast and fuses attention."""

    def __init__(self, recorder: Recorder):
        super().__init__()
        self._recorder = recorder
        self._cast_weights: dict[tuple[Tensor, torch.dtype, bool], Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._recorder.is_paused:
            return func(*args, **(kwargs or {}))
        args, kwargs = map_tensors(self._recorder.stand_in, (args, kwargs or {}))
        if func in _RUN_OTHER_CODE:
            with self, self._recorder.scopes.kept():
                return redispatch_function(func, types, args, kwargs)
        if func in _TO_PYTHON:
            return func(self._recorder.content(args[0], func.__name__), *args[1:], **kwargs)
        func, args, kwargs = _on_meta(func, args, kwargs)
        args, kwargs = self._autocast(getattr(func, "__name__", ""), (args, kwargs))
        output = _GPU_VERSIONS.get(func, func)(*args, **kwargs)
        self._recorder.scopes.label_gradients(flat_tensors(output))
        return output

    def _autocast(self, name: str, arguments: Any) -> Any:
        device = next(filter(torch.is_autocast_enabled, ("cuda", "cpu")), None)
        if not device or not (name in _AUTOCAST_DOWN or name in _AUTOCAST_UP):
            return arguments
        dtype = torch.get_autocast_dtype(device) if name in _AUTOCAST_DOWN else torch.float32

        def cast(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.dtype == torch.float64:
                return tensor
            if not (tensor.is_leaf and tensor.requires_grad):
                return tensor.to(dtype)
            key = tensor, dtype, torch.is_grad_enabled()  # Autocast casts each weight once.
            if key not in self._cast_weights:
                self._cast_weights[key] = tensor.to(dtype)
            return self._cast_weights[key]

        return map_tensors(cast, arguments)


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The call with the meta device in place of any other that it names."""
    if func in (Tensor.cuda, Tensor.cpu, Tensor.pin_memory):
        return Tensor.to, (args[0], "meta"), {}
    if func is Tensor.to:
        args = ["meta" if type(x) in (str, int, torch.device) else x for x in args]
    data = args[1:] if func is Tensor.new_tensor else args
    if func in _FROM_DATA and not any(map(torch.is_tensor, data)):
        return func, args, kwargs | {"device": "cpu"}  # The recorder then sees the values.
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": "meta"}
    return func, args, kwargs


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return F.dropout(input, p, training, inplace)


_GPU_VERSIONS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    F.dropout: _dropout,
}
"""Functions that are one kernel on a GPU, but several on other devices."""
