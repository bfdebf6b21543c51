"""Aliases of the array types that the processing steps exchange."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating]
ComplexArray = NDArray[np.complexfloating]
IntArray = NDArray[np.integer]
BoolArray = NDArray[np.bool_]
NumericArray = NDArray[np.number]
Shape = tuple[int, ...]
