"""Bundles, weights and records, and their format versions on disk."""
