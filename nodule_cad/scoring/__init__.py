"""Scoring marks against a reference."""
