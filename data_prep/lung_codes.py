"""The values in a mask of lungs or lobes, and the margin searched around it."""

import numpy as np
from scipy import ndimage

RIGHT, LEFT = 1, 2
NEAR_LUNG = 3  # Only in prepared data and inside the pipeline; never in a mask written for users.
MARGIN_MM = 6.0
LOBES = {"RUL": 1, "RML": 2, "RLL": 3, "LUL": 4, "LLL": 5}
LOBES_OF = {RIGHT: ("RUL", "RML", "RLL"), LEFT: ("LUL", "LUL", "LLL")}  # Upper, middle, lower. The lingula is upper.


def with_margin(lungs: np.ndarray, spacing_kji_mm: np.ndarray) -> np.ndarray:
    """Mark what lies just outside the lungs, so that masking does not cut off a nodule on the pleura."""
    near = ndimage.maximum_filter(lungs, 2 * np.rint(MARGIN_MM / spacing_kji_mm).astype(int) + 1) > 0
    return np.where(lungs > 0, lungs, near * np.uint8(NEAR_LUNG))


def is_lung(codes: np.ndarray) -> np.ndarray:
    return (codes == RIGHT) | (codes == LEFT)
