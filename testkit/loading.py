"""A policy for a test, loaded as a server loads its first."""

from pi0_server.policies.loading import CheckpointLoader
from pi0_server.policies.policy import Policy
from pi0_server.policies.settings import PolicySettings


def load_policy(settings: PolicySettings) -> Policy:
    """It shares nothing with other policies."""
    loader = CheckpointLoader(settings.device)
    policy = loader.start(settings)
    loader.prepare_to_serve()
    return policy
