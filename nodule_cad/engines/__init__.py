"""The MONAI engines, and the transforms that a config assembles for them."""
