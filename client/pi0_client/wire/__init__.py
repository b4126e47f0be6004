"""Requests and replies, to and from protobuf."""
