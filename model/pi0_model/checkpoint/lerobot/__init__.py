"""Checkpoints that LeRobot wrote."""
