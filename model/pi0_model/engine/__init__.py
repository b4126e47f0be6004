"""Running the sampler fast: static buffers, compilation and CUDA graphs. See `startup.py`."""
