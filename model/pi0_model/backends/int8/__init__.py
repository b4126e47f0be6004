"""A CPU's matrix products in 8-bit integers."""
