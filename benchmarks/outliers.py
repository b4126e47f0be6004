"""What FP8 and int8 do to π0's actions, with outliers injected into random weights."""

import argparse
from dataclasses import replace
from functools import partial

import torch

from pi0_model.engine.made_up import made_up_input
from pi0_model.engine.weights import frozen_copy
from testkit import full_size
from testkit.outliers import action_errors, with_outliers

# How many times larger those inputs are, and whether smaller weights cancel that.
CASES = ((1, False), (32, False), (1024, False), (32, True), (1024, True))
VOCABULARY = 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--cameras", type=int, default=3)
    arguments = parser.parse_args()
    checkpoint = full_size.in_memory("pi0", "cpu", arguments.layers)
    model = checkpoint.load_model(torch.device("cpu"), torch.bfloat16)[0]
    # It is copied for each run, and needs few of its words.
    model.embedding.data = model.embedding[:VOCABULARY].clone()
    model.sizes = replace(model.sizes, vocabulary=VOCABULARY)
    item = made_up_input(checkpoint.recipe, model.sizes, arguments.cameras, 20)

    def load(factor, cancelled):
        return with_outliers(frozen_copy(model), factor, cancelled)

    for factor, cancelled in CASES:
        errors = action_errors(partial(load, factor, cancelled), checkpoint.recipe, [item])
        print(
            f"outliers x{factor}{', cancelled' if cancelled else ''}:",
            "; ".join(
                f"{way} mean {e.mean():.1%}, worst {e.max():.1%}" for way, e in errors.items()
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
