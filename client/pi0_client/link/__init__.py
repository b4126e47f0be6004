"""Connections to servers, and the choice of which replica to use."""
