"""How well the demo policy does its task, and what delay and poor links do to it.

Name parts to run only those. No episode here was trained on, and `sweep` has episodes of its own.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch

from pi0_client.commands.relay import Faults
from pi0_demo.world import Outcome
from testkit.lockstep import Lockstep, blank_cameras, other_colour, random_colour

EPISODES, DELAYS_MS = 500, (0, 100, 200, 300, 400)
TEN_STEPS = {"num_steps": 10}  # as real checkpoints have, since the defaults are chosen for them
PLOT = Path("docs/images/delay.png")
# The recipe's rtc_mode, and whether the robot stops for each chunk.
WAYS = {
    "stop and wait": ("off", True),
    "no real-time chunking": ("off", False),
    "guided": ("guided", False),
    "exact": ("exact", False),
    "trained": ("trained", False),
}
LINKS = {
    "clean": Faults(),
    "5 to 150 ms each way": Faults(jitter=(0.005, 0.15)),
    "a fifth 300 to 400 ms late": Faults(late_share=0.2, late_by=(0.3, 0.4)),
    "a fifth 300 to 1,000 ms late": Faults(late_share=0.2, late_by=(0.3, 1)),
}


def interval(values):
    """The mean, and how far its 95% interval reaches below and above. Wilson's, for a rate."""
    count, mean, z = len(values), values.mean() if len(values) else math.nan, 1.96
    if values.dtype != bool:
        return mean, *[z * values.std(ddof=1) / math.sqrt(count) if count > 1 else 0] * 2
    centre = (mean + z**2 / (2 * count)) / (1 + z**2 / count)
    reach = z * math.sqrt(mean * (1 - mean) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return mean, max(mean - centre + reach, 0), max(centre + reach - mean, 0)


def report(label, episodes):
    figures = [interval(v) for v in (episodes.success, episodes.seconds, episodes.boundary_jerk)]
    (rate, below, above), (seconds, spread, _), (jerk, jerk_spread, _) = figures
    print(
        f"{label:<34} success {rate:6.1%} ({rate - below:.1%} to {rate + above:.1%}); "
        f"{seconds:.2f} ± {spread:.2f} s; jerk {jerk:.0f} ± {jerk_spread:.0f} at boundaries, "
        f"{episodes.other_jerk.mean():.0f} elsewhere",
        flush=True,
    )
    return figures


def success():
    policy, seeds = Lockstep(), range(EPISODES)
    report("as shipped", policy.run(seeds))
    report("a colour drawn at random", policy.run(seeds, prompt=random_colour))
    report("always another colour", policy.run(seeds, prompt=other_colour))
    report("blank cameras", policy.run(seeds, cameras=blank_cameras))
    report("bfloat16", Lockstep(dtype=torch.bfloat16).run(seeds))
    for mode in ("fp8", "fp8_vision"):
        report(mode, Lockstep(dtype=torch.bfloat16, engine_options={mode: True}).run(seeds))
    report("int8", Lockstep(dtype=torch.bfloat16, engine_options={"int8": True}).run(seeds))


def links():
    for mode in ("guided", "trained", "off"):
        policy = Lockstep(rtc_mode=mode)
        for name, faults in LINKS.items():
            report(f"{mode}, {name}", episodes := policy.run(range(EPISODES), faults=faults))
            print(
                f"{'':<34} wall {(episodes.outcomes == Outcome.HIT_THE_WALL).mean():.1%}; longest "
                f"step {episodes.boundary_step:.3f} at a new chunk, {episodes.other_step:.3f} "
                f"elsewhere; {episodes.starved_share:.1%} of ticks starved; "
                f"{episodes.dropped_share:.0%} of chunks dropped; {len(episodes.refusals)} refusals"
            )


def sweep():
    for schedule in ("exp", "linear", "ones", "zeros"):
        for weight in (2.5, 5, 10, 20):
            policy = Lockstep(
                **TEN_STEPS,
                rtc_mode="guided",
                rtc_schedule=schedule,
                rtc_max_guidance_weight=weight,
            )
            episodes = policy.run(range(10**6, 10**6 + EPISODES), delay_ms=200)
            report(f"guided, {schedule}, {weight}, at 200 ms", episodes)


def delay():
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    axes = figure.subplots(1, 3)
    for shift, (name, (mode, stops)) in enumerate(WAYS.items(), -2):
        policy = Lockstep(**TEN_STEPS, rtc_mode=mode)
        rows = [
            report(f"{name}, {ms} ms", policy.run(range(EPISODES), ms, stop_and_wait=stops))
            for ms in DELAYS_MS
        ]
        for plot, scale, (means, *reach) in zip(
            axes, (100, 1, 1), np.transpose(rows, (1, 2, 0)), strict=True
        ):
            x = np.add(DELAYS_MS, 3 * shift)  # so that the bars do not hide each other
            plot.errorbar(x, scale * means, scale * np.array(reach), label=name, marker="o", ms=3)
    titles = "Success, %", "Time to finish, s", "Jerk at chunk boundaries, table widths/s³"
    for plot, title in zip(axes, titles, strict=True):
        plot.set(title=title, xlabel="added delay, ms", xticks=DELAYS_MS)
        plot.grid(alpha=0.3)
    axes[2].set_yscale("log")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(PLOT, dpi=100)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (success, links, sweep, delay)}
    for name in sys.argv[1:] or parts:
        parts[name]()
