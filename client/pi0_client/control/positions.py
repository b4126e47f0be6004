"""Which values of an action are targets for entries of the state, and not, say, velocities."""

from pi0_client.wire.replies import Description

_SAME_RANGE = 0.6  # the overlap of two ranges, as a share of both together


def position_joints(description: Description) -> tuple[list[int], list[int]]:
    """Their indices in an action, and in the state."""
    pairs = _by_name(description) or _by_range(description)
    return list(pairs), list(pairs.values())


def _by_name(description: Description) -> dict[int, int]:
    sensed = {name: index for index, name in enumerate(description.state_names)}
    return {i: sensed[name] for i, name in enumerate(description.action_names) if name in sensed}


def _by_range(description: Description) -> dict[int, int]:
    if description.state_ranges is None or description.action_ranges is None:
        return {}
    states = list(zip(*description.state_ranges, strict=True))
    actions = list(zip(*description.action_ranges, strict=True))
    # The server gives a relative action exactly the range of its joint, wherever that stands.
    equal = {i: states.index(ends) for i, ends in enumerate(actions) if states.count(ends) == 1}
    alike = {
        i: i
        for i, ((a, b), (c, d)) in enumerate(zip(states, actions, strict=False))
        if min(b, d) - max(a, c) > _SAME_RANGE * (max(b, d) - min(a, c))
    }
    pairs = alike | equal
    return pairs if 2 * len(pairs) > len(actions) else {}  # fewer would be chance
