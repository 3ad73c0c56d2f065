"""The three 2D U-Nets, their chain and their loss."""
