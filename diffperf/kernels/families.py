"""The kinds of kernel. Tables, fits, commands and study files all read this list."""

from diffperf.kernels.attention import Attention
from diffperf.kernels.base import Kernel
from diffperf.kernels.elementwise import Elementwise
from diffperf.kernels.gemm import Gemm
from diffperf.kernels.latent import LatentAttention
from diffperf.kernels.moe import Moe
from diffperf.kernels.profile import Profile
from diffperf.kernels.scan import Scan

KERNELS: dict[str, type[Kernel]] = {
    "gemm": Gemm,
    "attention": Attention,
    "elementwise": Elementwise,
    "moe": Moe,
    "kernel": Profile,
    "latent_attention": LatentAttention,
    "scan": Scan,
}
"""Each family under its `op`."""
