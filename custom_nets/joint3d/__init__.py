"""The 3D network that proposes nodules and rejects false positives."""
