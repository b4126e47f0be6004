"""Errors whose message is written for the person who has to fix the cause."""


class SetupError(Exception):
    """The checkpoint, recipe, tokenizer or device cannot be served."""


class ObservationError(ValueError):
    """An observation that the policy cannot answer rightly."""


class InferenceError(RuntimeError):
    """The model ran, but its result must not move a robot."""
