"""Transformers: their configs, their layouts on a cluster, and their steps."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["layers"])
