"""Loading a policy, and taking one request through it."""
