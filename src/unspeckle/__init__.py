"""From shearography, ESPI and holography frames to displacement, strain or a verdict.

>>> import numpy as np, unspeckle
>>> ramp = np.angle(np.exp(0.4j * np.arange(200))) * np.ones((100, 1))
>>> unwrapped = unspeckle.unwrap(unspeckle.denoise(ramp))
>>> round(float(unwrapped[50, 150] - unwrapped[50, 50]))
40
"""

import lazy_loader

__version__ = "0.1.0"
# The names in __init__.pyi are imported on first use, which keeps the start-up time short.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
