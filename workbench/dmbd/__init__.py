"""Dynamic Markov blanket discovery: which parts form an object, and where is its boundary?"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
