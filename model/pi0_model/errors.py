"""Errors whose message is written for the person who has to fix the cause."""


class SetupError(Exception):
    """The checkpoint, recipe, tokenizer or device cannot be served."""


class NotEnoughMemoryError(SetupError):
    """A policy does not fit on the host, in its container or on the GPU."""


class ObservationError(ValueError):
    """An observation that the policy cannot answer rightly."""

    cause = "request"  # one of a few words, for metrics


class CameraError(ObservationError):
    cause = "camera"


class FrameError(ObservationError):
    cause = "frame"


class StateError(ObservationError):
    cause = "state"


class PromptError(ObservationError):
    cause = "prompt"


class InferenceError(RuntimeError):
    """The model ran, but its result must not move a robot."""


class UndecodableError(InferenceError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the model's tokens are not an action chunk: {reason}")
