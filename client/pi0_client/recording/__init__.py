"""Recordings in MCAP. Only `recorder` may be imported without the `record` extra."""
