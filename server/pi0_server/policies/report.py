"""What `pi0-serve --check` prints."""

import torch

from pi0_model.recipe.draft import recipe_table
from pi0_server.policies.loading import open_with
from pi0_server.policies.settings import PolicySettings


def check_checkpoint(settings: PolicySettings) -> str:
    checkpoint = open_with(settings)
    # Reads and checks every tensor, but keeps none.
    model, fingerprint = checkpoint.load_model(torch.device("meta"), torch.float32)
    return (
        f"{'checkpoint':<25}{checkpoint.folder}\n"
        f"{'fingerprint':<25}{fingerprint}\n"
        f"{'parameters in use':<25}{sum(p.numel() for p in model.parameters()):,}\n"
        f"{'tokenizer':<25}{checkpoint.tokenizer.path}\n\n"
        f"{recipe_table(checkpoint.recipe, checkpoint.origins)}"
    )
