"""Stubs generated from pi0/v1/policy.proto by `make stubs`."""
