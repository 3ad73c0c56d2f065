"""What the commands other than `detect` do with bundles."""
