"""`--policy.type=pi0serve`. LeRobot finds the other modules by their names, once it is chosen."""

from lerobot_policy_pi0serve.configuration_pi0serve import Pi0ServeConfig

__all__ = ["Pi0ServeConfig"]
