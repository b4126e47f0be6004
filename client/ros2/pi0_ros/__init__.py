"""A ROS 2 node that drives a robot from a pi0-serve server."""
