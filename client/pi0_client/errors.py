"""Why there is no chunk. The client stays usable after each of these."""


class PolicyError(Exception):
    """The base of every error that the client raises."""


class InvalidObservation(PolicyError, ValueError):
    """The observation was refused, and would be again."""


class InferenceFailed(PolicyError):
    """The server failed on this request, or the model's actions were not finite or were wild."""


class ServerUnavailable(PolicyError, ConnectionError):
    """No server was ready in time, or the connection broke."""


class ServerFull(ServerUnavailable):
    """The server could not take this robot and keep its others on time."""


class ServerBusy(ServerUnavailable):
    """The server's admitted robots left it no time for this request."""


class RobotHeld(PolicyError):
    """An operator holds this robot, so it gets no chunk until `pi0-ctl resume`."""


class UnsafeAction(PolicyError):
    """The next action would have broken the robot's `limits` or `max_step`."""


class Unauthorized(PolicyError, PermissionError):
    """The server wants a token, and this robot's is missing, wrong or revoked."""


class UnknownPolicy(PolicyError, LookupError):
    """The server has no policy of that name; or none was named, and there are several."""


class PolicyTimeout(PolicyError, TimeoutError):
    """The server did not answer in time."""


class Superseded(PolicyError):
    """A newer request on the same stream took this one's place."""
