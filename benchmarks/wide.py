"""The engine's time over policies, cameras, prompts, batches and RTC modes, at the real widths.

    python -m benchmarks.wide --device cuda
    python -m benchmarks.wide --device cpu --layers 2

With `--layers` each tower has only that many, so its times compare shapes and nothing else.
"""

import argparse
import gc
from dataclasses import replace

import numpy as np
import torch

from pi0_model.engine.device import choose_device
from pi0_model.engine.made_up import made_up_input, with_guide
from pi0_model.engine.startup import start_engine
from pi0_model.recipe import Camera
from testkit import full_size

FOUR_CAMERAS = tuple(Camera(name) for name in "abcd")


def time_shapes(kind, shapes, arguments, **changes):
    checkpoint = full_size.in_memory(kind, arguments.device, arguments.layers)
    recipe = replace(checkpoint.recipe, cameras=FOUR_CAMERAS, **changes)
    device = choose_device(arguments.device)
    engine = start_engine(
        lambda: checkpoint.load_model(device, torch.bfloat16)[0],
        recipe,
        max_batch=max(batch for batch, _, _ in shapes),
    )
    steps = recipe.max_decoding_steps - 1 if kind == "pi0_fast" else recipe.num_steps
    for batch, cameras, tokens in shapes:
        item = with_guide(made_up_input(recipe, checkpoint.sizes, cameras, tokens))
        runs = [engine.run([item] * batch).times for _ in range(1 + arguments.repeats)]
        vision, prefix, last = np.median(runs[1:], axis=0)
        print(
            f"{kind:<8} {recipe.rtc_mode:<7} batch {batch:>2}, {cameras} cameras, "
            f"{tokens:>3} tokens: "
            f"vision {vision:7.1f}  prefix {prefix:7.1f}  {steps:>2} steps {last:7.1f} ms; "
            f"{(vision + prefix + last) / batch:7.1f} ms each",
            flush=True,
        )
    del engine
    gc.collect()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    by_cameras = [(1, cameras, 20) for cameras in (1, 2, 3, 4)]
    # 17 and 129 tokens, and batches of 5 and 9, are the worst cases for padding.
    by_batch = [(batch, 3, 20) for batch in (2, 5, 9, 16)]
    time_shapes("pi0", [*by_cameras, (1, 3, 16), (1, 3, 17), (1, 3, 48), *by_batch], arguments)
    for mode in ("off", "trained", "exact"):
        time_shapes("pi0", [(1, 3, 20)], arguments, rtc_mode=mode, rtc_training_max_delay=10)
    time_shapes("pi05", [(1, 2, 58), (1, 3, 58), (1, 3, 129), (1, 3, 200), (8, 3, 58)], arguments)
    time_shapes("pi05", [(1, 3, 58)], arguments, rtc_mode="trained", rtc_training_max_delay=10)
    time_shapes("pi0_fast", [(1, 2, 58), (1, 3, 200), (8, 2, 58)], arguments, max_decoding_steps=5)


if __name__ == "__main__":
    main()
