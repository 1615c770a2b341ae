"""`init_distributed`, and the collectives that ranks call together."""
