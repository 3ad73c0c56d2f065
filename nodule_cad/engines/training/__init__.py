"""Training any of the bundles on prepared data."""
