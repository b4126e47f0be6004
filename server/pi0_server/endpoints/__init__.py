"""The ports that robots connect to, their streams, and the limits on them."""
