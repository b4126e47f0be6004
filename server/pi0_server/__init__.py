"""The pi0-serve process: settings, the gRPC service, scheduling, metrics and probes."""
