"""Checkpoint readers. Each gives weights in one layout and a recipe; see `load.py`."""
