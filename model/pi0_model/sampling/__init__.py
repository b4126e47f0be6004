"""From the network's layers to its output: flow matching, and π0-FAST's token decoding."""
