"""Which version of which policy a robot gets. Pure logic: the time is passed in, in seconds."""

import hashlib
import logging
import math
from collections.abc import Mapping

from pi0_model.recipe import Recipe
from pi0_proto import policy_pb2 as pb
from pi0_server.catalog.file import Entry, Source
from pi0_server.monitoring.policies import PolicyMetrics
from pi0_server.policies.policy import Policy
from pi0_server.policies.settings import normalize_name
from pi0_server.policies.version import Role, Version

log = logging.getLogger(__name__)

CONNECT_SECONDS = 3.0  # an unused old version waits this long for a robot that is on its way
_MUST_MATCH = ("state_dim", "action_dim", "raw_units")
_MUST_MATCH_IF_KNOWN = ("state_names", "action_names", "control_hz")
_LONGEST_LIST = 500  # characters; a gRPC status must stay small


class UnknownPolicy(Exception):
    """The choice fits no policy."""


class NotLoaded(Exception):
    """The file has this policy, but the server has no version of it yet."""


def is_in_share(policy: str, robot: str, share: float) -> bool:
    """The same on every replica. A larger share has all the robots of a smaller one."""
    digest = hashlib.sha256(f"{policy}\0{robot}".encode()).digest()
    return bool(robot) and int.from_bytes(digest[:8], "big") < share * 2**64


def canary_problem(name: str, current: Recipe, canary: Recipe) -> str | None:
    """Why it must get no robots: they could not tell that its values mean something else."""
    known = [f for f in _MUST_MATCH_IF_KNOWN if getattr(current, f) and getattr(canary, f)]
    fields = [f for f in (*_MUST_MATCH, *known) if getattr(current, f) != getattr(canary, f)]
    if not fields:
        return None
    return (
        f"the canary of {name!r} gets no robots, since it differs from that policy in "
        f"{' and '.join(fields)}; serve it under a name of its own"
    )


class Catalog:
    """Only the event loop changes it. `versions` and `problems` may be read from any thread."""

    def __init__(self, metrics: PolicyMetrics, keep_old_seconds: float) -> None:
        self._metrics, self._keep_old_seconds = metrics, keep_old_seconds
        self.wanted: Mapping[str, Entry] = {}
        self.problems: list[str] = []  # why something that is wanted is not served
        self._versions: dict[tuple[str, Source], Version] = {}
        self._active: dict[tuple[str, Role], Version] = {}  # all but the old ones
        self._only_name: str | None = None  # the policy for robots that name none

    @property
    def versions(self) -> list[Version]:
        return list(self._versions.copy().values())

    @property
    def loaded(self) -> dict[Source, Policy]:
        return {source: version.policy for (_, source), version in self._versions.items()}

    def wants(self, source: Source) -> bool:
        """From any thread."""
        return any(source in entry.sources for entry in self.wanted.values())

    def missing(self) -> dict[Source, list[str]]:
        """What is yet to be loaded, with its policies' names. A canary waits for its policy."""
        loaded, missing = self.loaded, dict[Source, list[str]]()
        for name, entry in self.wanted.items():
            sources = entry.sources if (name, "current") in self._active else [entry.current]
            for source in dict.fromkeys(sources):
                if source not in loaded:
                    missing.setdefault(source, []).append(name)
        return missing

    def update(self, now: float, newly_loaded: Mapping[Source, Policy] = {}) -> list[str]:
        """Serve what is wanted. Where that is not loaded, what was served stays.

        Return the problem of each canary that gets no robots.
        """
        problems = []
        loaded, active = self.loaded | dict(newly_loaded), dict[tuple[str, Role], Version]()
        for name, entry in self.wanted.items():
            if not (current := self._version_for(name, "current", entry.current, loaded)):
                continue
            active[name, "current"] = current
            canary = entry.canary and self._version_for(name, "canary", entry.canary, loaded)
            if canary and canary is not current:
                active[name, "canary"] = canary
                # One that only stays until its successor has loaded gains no robots.
                is_wanted = entry.canary in loaded
                canary.share = entry.share if is_wanted else min(canary.share, entry.share)
                recipes = current.policy.transforms.recipe, canary.policy.transforms.recipe
                if problem := canary_problem(name, *recipes):
                    canary.share = 0
                    problems.append(problem)
        for (name, role), version in active.items():
            if self._active.get((name, role)) is not version:
                log.info("the %s checkpoint is %s", role, version)
            version.role, version.expires_at = role, math.inf
        for version in self._active.values():
            if version not in active.values():
                log.info("the checkpoint %s is old; robots keep it until they reset", version)
                version.role, version.expires_at = "old", now + self._keep_old_seconds
                version.keep_until(now + CONNECT_SECONDS)
        self._active = active
        # A second policy makes a name necessary only once it is served.
        if len(self.wanted) == 1:
            (self._only_name,) = self.wanted
        elif self._names != [self._only_name]:
            self._only_name = None
        return problems

    def choose(self, choice: pb.Choice, now: float) -> Version:
        """The version with the choice's fingerprint if there is one, or else the robot's own."""
        name, robot = normalize_name(choice.policy), normalize_name(choice.robot)
        kept = [
            version
            for version in self._versions.values()
            if version.policy.fingerprint == choice.fingerprint
            and name in ("", version.name)
            and now < version.expires_at
        ]
        if kept:  # several, if only how they run differs, as for a canary in another dtype
            return max(kept, key=lambda v: (v is self.assigned(v.name, robot, now), v.expires_at))
        if not name and self._only_name is not None:
            name = self._only_name
        if version := self.assigned(name, robot, now):
            return version
        if name in self.wanted or not self._names:
            raise NotLoaded(f"the policy {name[:80]!r} is not loaded yet")
        if self._names == [""]:
            raise UnknownPolicy(f"it has no policy {name[:80]!r}; its only policy has no name")
        names = ", ".join(map(repr, self._names))
        names = names if len(names) <= _LONGEST_LIST else f"{names[:_LONGEST_LIST]}..."
        problem = f"it has no policy {name[:80]!r}" if name else "no policy was named"
        raise UnknownPolicy(f"{problem}; choose one of {names}")

    def assigned(self, name: str, robot: str, now: float) -> Version | None:
        """The version that this robot's next episode should use."""
        canary = self._active.get((name, "canary"))
        if canary and is_in_share(name, robot, canary.share) and not canary.passes_over(robot, now):
            return canary
        return self._active.get((name, "current"))

    def remove_unused(self, now: float) -> list[Policy]:
        """Remove the old versions that nobody needs. Return the policies that were only theirs."""
        removed = {}
        for (name, source), version in list(self._versions.items()):
            is_unwanted = now >= min(version.wanted_until, version.expires_at)
            if version.role == "old" and not version.streams and is_unwanted:
                log.info("freeing the checkpoint %s", version)
                del self._versions[name, source]
                self._metrics.release(version.metrics)
                removed[source] = version.policy
        return [policy for source, policy in removed.items() if source not in self.loaded]

    @property
    def _names(self) -> list[str]:
        return [name for name, role in self._active if role == "current"]

    def _version_for(
        self, name: str, role: Role, source: Source, loaded: Mapping[Source, Policy]
    ) -> Version | None:
        if source not in loaded:
            return self._active.get((name, role))
        if (name, source) not in self._versions:
            policy = loaded[source]
            metrics = self._metrics.acquire(name, policy.fingerprint)
            self._versions[name, source] = Version(name, policy, metrics)
        return self._versions[name, source]
