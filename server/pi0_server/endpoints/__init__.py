"""The ports that robots and probes connect to, the streams, and the limits on them."""
