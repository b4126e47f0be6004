"""Triton stand-ins for the operations of `network.ops`. Only a CUDA engine imports them."""
