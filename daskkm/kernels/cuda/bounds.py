"""The rounding errors that the kernels allow for. docs/gpu.md derives them."""

import math

import numpy as np

MAX_PRODUCT_FEATURES = 65_536  # keeps product_errors far below one, as the margin's derivation needs


def direct_errors(n_features: int, chain_length: int, real: np.dtype) -> tuple[float, float]:
    """Relative and absolute gap beyond which two distances from direct differences are surely in order.

    ``chain_length`` is the most additions that one square goes through.
    """
    unit, smallest = (2.0**-24, 2.0**-126) if real.itemsize == 4 else (2.0**-53, 2.0**-1022)
    exponent = 2.5 * ((chain_length + 5) * unit + (n_features + 3) * 2.0**-53)
    return math.expm1(min(exponent, 50.0)), n_features * smallest


def product_errors(n_features: int, truncates_to_tf32: bool) -> tuple[float, float]:
    """A score's error as a share of its terms' magnitudes, and the norm of what underflow takes of a row."""
    return (n_features + 16) * 2.0**-22 + truncates_to_tf32 * 2.0**-9, math.sqrt(n_features) * 2.0**-24
