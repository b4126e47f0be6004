"""From an observation to the model's input, and from its output to actions. It has no torch."""

from pi0_model.transforms.model_input import Image, ModelInput
from pi0_model.transforms.transforms import Transforms

__all__ = ["Image", "ModelInput", "Transforms"]
