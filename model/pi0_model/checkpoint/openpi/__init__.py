"""Checkpoints that openpi wrote."""
