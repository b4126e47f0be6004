"""Training, on the modules that serve. See docs/training.md."""
