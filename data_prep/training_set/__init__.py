"""The prepared data format, how it is made, and the patches drawn from it."""
