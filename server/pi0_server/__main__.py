"""The `pi0-serve` command."""

import importlib.metadata
import importlib.util
import sys


def main() -> None:
    if "--version" in sys.argv[1:]:
        print("pi0-serve", importlib.metadata.version("pi0-serve"))
        return
    if not all(map(importlib.util.find_spec, ("torch", "pydantic_settings", "grpc_health"))):
        sys.exit(
            "pi0-serve: this install has only the robot's side. "
            "Install the project again with its [server] extra: pip install '.[server]'"
        )
    from pi0_server.command import run

    run()


if __name__ == "__main__":
    main()
