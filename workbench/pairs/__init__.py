"""The pair operator: low-rank predictive coupling between fMRI parcels, and the gate on its claims."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
