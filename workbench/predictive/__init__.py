"""Predictive coding: each layer predicts the one below, errors travel up, and every update is local."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
