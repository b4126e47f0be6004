"""Faster ways to compute what `network` specifies."""
