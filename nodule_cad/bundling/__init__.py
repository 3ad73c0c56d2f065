"""What MONAI's own commands call. Users' bundle folders hold these names, so they never move."""
