"""Sending a recording to a server, and finding what is wrong with the answers."""

import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from tqdm import tqdm

from lerobot_policy_pi0serve.check.recording import Array, Moment, Recording
from lerobot_policy_pi0serve.check.scoring import (
    Score,
    is_surely_better,
    joint_ranges,
    restlessness,
    score,
)
from lerobot_policy_pi0serve.matching import match_cameras, match_joints
from pi0_client import Description, InferenceFailed, InvalidObservation, Observation, PolicyClient
from pi0_client.control.options import Options

# Limits on an error, as a share of the error of standing still.
MOST_ERROR, _MOST_JOINT_ERROR = 0.75, 1.25
_CLEARLY_BETTER = 0.75  # another reading of the data is reported if it cuts the error to this share
_SPEEDS = (1 / 3, 1 / 2, 3 / 5, 5 / 3, 2.0, 3.0)  # the ratios of the usual frame rates
_MOST_WORSE, _NEGLIGIBLE = 1.1, 0.01  # a second server's error: times the first's, plus a little
_ON_THE_ARM = re.compile("wrist|hand|gripper", re.IGNORECASE)
_MOVING_VIEW = 5.0  # of restlessness; sensor noise and compression give less


@dataclass(frozen=True)
class Settings:
    samples: int
    by_name: bool = False
    prompt: str | None = None
    rename_map: Mapping[str, str] = field(default_factory=dict)
    absent_cameras: Collection[str] = ()


@dataclass
class Examination:
    """Of one server. It passed if it has no faults."""

    address: str
    description: Description
    faults: list[str] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)  # with the checkpoint's names and order
    joints: list[str] = field(default_factory=list)
    samples: Array | None = None  # [moments, samples, horizon, joints]
    score: Score | None = None  # None if the server could not be asked


def examine(
    address: str, client: PolicyClient, recording: Recording, settings: Settings
) -> Examination:
    found = Examination(address, description := client.describe())
    if Options(hz=recording.fps).rate_problem(description):
        found.faults.append(
            f"Wrong frame rate: the dataset has {recording.fps:g} frames a second, and the "
            f"checkpoint was trained at {description.control_hz:g}."
        )
    try:
        _translate(recording, settings, found)
        found.samples = _sample(client, found.moments, settings.samples, f"asking {address}")
    except (InvalidObservation, InferenceFailed) as error:
        found.faults.append(f"The dataset's frames were refused: {error}.")
        return found
    found.score = _score(found.samples, found.moments)
    found.faults += _large_errors(found.score, found.joints)
    if not description.control_hz:
        found.faults += _other_speed(found.samples, found.moments, recording.fps)
    found.faults += _swapped_cameras(client, found.moments, settings.samples, found.score)
    return found


def compare(first: Examination, second: Examination) -> Array | None:
    """Each joint's mean difference between the two servers' chunks, from the same noise."""
    if first.samples is None or second.samples is None or not (first.score and second.score):
        return None
    if first.joints != second.joints:
        second.faults.append(f"Its joints are not those of {first.address}, in the same order.")
        return None
    if second.score.ratio > _MOST_WORSE * first.score.ratio + _NEGLIGIBLE:
        second.faults.append(
            f"Its error is {second.score.ratio:.0%} of standing still's, where that of "
            f"{first.address} is {first.score.ratio:.0%}."
        )
    steps = min(first.samples.shape[2], second.samples.shape[2])
    gaps: Array = np.abs(first.samples[:, :, :steps] - second.samples[:, :, :steps]).mean((0, 1, 2))
    return gaps


def _translate(recording: Recording, settings: Settings, found: Examination) -> None:
    description, first = found.description, recording.moments[0]
    cameras = match_cameras(first.images, description, settings.absent_cameras, settings.rename_map)
    if first.actions.shape[1] != description.action_dim:
        raise InvalidObservation(
            f"its actions have {first.actions.shape[1]} values, and the checkpoint's have "
            f"{description.action_dim}"
        )
    is_named_alike = recording.state_names == recording.action_names
    state_names = description.state_keys if is_named_alike else description.state_names
    state_order = match_joints(recording.state_names, state_names, len(first.state), "its state")
    action_order = match_joints(
        recording.action_names, description.action_names, description.action_dim, "its action"
    )
    found.joints = list(description.action_names or recording.action_names) or [
        f"joint {index}" for index in action_order
    ]
    is_reordered = any(order != sorted(order) for order in (state_order, action_order))
    if is_reordered and not settings.by_name:
        found.faults.append(
            f"Reordered joints: the dataset has the state {recording.state_names} and the action "
            f"{recording.action_names}, and the checkpoint has {list(description.state_keys)} and "
            f"{found.joints}. A program that sends vectors would scramble them. If yours goes by "
            "name, as the LeRobot plug-in and the ROS 2 node do, pass --by-name."
        )
    found.moments = [
        replace(
            moment,
            images={name: moment.images[key] for key, name in cameras.items()},
            state=moment.state[state_order],
            actions=moment.actions[:, action_order],
            prompt=settings.prompt or moment.prompt,
        )
        for moment in recording.moments
    ]


def _sample(client: PolicyClient, moments: list[Moment], samples: int, label: str) -> Array:
    """Every server and every variation gets the same seeds."""
    repeated = [moment for moment in moments for _ in range(samples)]
    chunks = client.infer_many(
        Observation(moment.images, moment.state, moment.prompt, seed=seed)
        for seed, moment in enumerate(tqdm(repeated, label, leave=False))
    )
    actions = np.array([chunk.actions for chunk in chunks])
    return actions.reshape(len(moments), samples, *actions.shape[1:])


def _score(samples: Array, moments: list[Moment], speed: float = 1.0) -> Score:
    futures = [moment.actions for moment in moments]
    return score(samples, futures, joint_ranges(futures), speed)


def _large_errors(found: Score, joints: list[str]) -> list[str]:
    worst = [j for j, ratio in zip(joints, found.ratios, strict=True) if ratio > _MOST_JOINT_ERROR]
    if found.ratio <= MOST_ERROR and not worst:
        return []
    where = f" It is worse than standing still at {', '.join(worst)}." if worst else ""
    return [
        f"The chunks do not follow the recording: their error is {found.ratio:.0%} of standing "
        f"still's.{where} Look at the joints' order and units, the images and the prompt."
    ]


def _other_speed(samples: Array, moments: list[Moment], fps: float) -> list[str]:
    """For a checkpoint that does not know its rate."""
    ratios = {speed: _score(samples, moments, speed).ratio for speed in (1.0, *_SPEEDS)}
    best = min(ratios, key=ratios.__getitem__)
    if ratios[best] > min(_CLEARLY_BETTER * ratios[1.0], MOST_ERROR):
        return []
    return [
        f"Wrong frame rate: the dataset has {fps:g} frames a second, but the chunks fit it best "
        f"when played at about {fps / best:.0f}. The error falls from {ratios[1.0]:.0%} to "
        f"{ratios[best]:.0%}."
    ]


def _swapped_cameras(
    client: PolicyClient, moments: list[Moment], samples: int, as_recorded: Score
) -> list[str]:
    """A policy can beat standing still from its state alone, so each pair is tried both ways."""
    faults = []
    for one, other in itertools.combinations(moments[0].images, 2):
        swapped = [
            replace(m, images=m.images | {one: m.images[other], other: m.images[one]})
            for m in moments
        ]
        try:
            chunks = _sample(client, swapped, samples, f"swapping {one} and {other}")
        except InferenceFailed:  # wild actions, so this way round is no better
            continue
        exchanged = _score(chunks, moments)
        gain = f"the error falls from {as_recorded.ratio:.1%} to {exchanged.ratio:.1%}"
        fault = f"Swapped cameras: with {one} and {other} exchanged, {gain}."
        if exchanged.ratio < as_recorded.ratio and (clue := _wrong_view(moments, one, other)):
            faults.append(f"{fault} {clue}")
        elif exchanged.ratio < _CLEARLY_BETTER * as_recorded.ratio or is_surely_better(
            exchanged, as_recorded
        ):
            faults.append(fault)
    return faults


def _wrong_view(moments: list[Moment], *cameras: str) -> str | None:
    """A policy may hardly mind the order of its cameras, but their pictures still show it."""
    motion = {name: restlessness([moment.images[name] for moment in moments]) for name in cameras}
    still, moving = sorted(cameras, key=motion.__getitem__)
    is_clear = motion[moving] > max(_MOVING_VIEW, 3 * motion[still])
    if is_clear and _ON_THE_ARM.search(still) and not _ON_THE_ARM.search(moving):
        return f"The view of {still} stays fixed, while that of {moving} moves."
    return None
