"""Learning a brain-computer interface from dendritic error signals: a simulator and its analysis."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
