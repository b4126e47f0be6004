"""The gauges that are worked out from the server's state at each scrape, on the metrics' thread."""

from collections.abc import Callable

from pi0_server.batching.capacity import Needs
from pi0_server.batching.dispatcher import Dispatcher
from pi0_server.catalog.catalog import Catalog
from pi0_server.endpoints.member import needs_of
from pi0_server.monitoring.metrics import Metrics
from pi0_server.monitoring.policies import Loaded, LoadedMetrics
from pi0_server.policies.policy import MAX_STREAMS
from pi0_server.policies.version import Version


def show_catalog(metrics: Metrics, catalog: Catalog) -> None:
    metrics.registry.register(
        LoadedMetrics(lambda: [Loaded(v.entry(), v.policy.description) for v in catalog.versions])
    )
    metrics.policies_problems.set_function(lambda: len(catalog.problems))
    metrics.engine_fallback.set_function(
        lambda: any(version.policy.fallback is not None for version in catalog.versions)
    )
    metrics.device_memory.set_function(  # each gives the whole process's
        lambda: max((version.policy.device_bytes() for version in catalog.versions), default=0)
    )


def show_places(
    metrics: Metrics, catalog: Catalog, dispatcher: Dispatcher, is_draining: Callable[[], bool]
) -> None:
    def occupancy() -> tuple[int, int]:
        usual = [_usual_needs(version) for version in catalog.versions if version.role != "old"]
        if not usual:
            return 0, 0
        return dispatcher.occupancy(max(usual, key=lambda needs: needs.load), MAX_STREAMS)

    def load() -> float:
        robots, spare = occupancy()
        return robots and robots / (robots + spare)

    metrics.spare_robots.set_function(lambda: 0 if is_draining() else occupancy()[1])
    metrics.robot_load.set_function(load)


def _usual_needs(version: Version) -> Needs:
    """Those of a Controller with its defaults."""
    recipe = version.policy.transforms.recipe
    half_chunk = recipe.action_horizon / 2 / (recipe.control_hz or 50)
    return needs_of(version, 1 / half_chunk, half_chunk)
