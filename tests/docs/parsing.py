"""Take a program as far as its own argument parser, and no further.

As `python -m tests.docs.parsing PROGRAM WORD...`, it does that in another environment.
"""

import argparse
import sys
from importlib.metadata import entry_points
from unittest import mock


class _Parsed(BaseException):
    pass


def parse_only(main, words):
    """Return what `main` makes of `words`. It raises SystemExit if it refuses them."""
    parse = argparse.ArgumentParser.parse_args

    def stop(*arguments, **options):
        raise _Parsed(parse(*arguments, **options))

    with (
        mock.patch.object(sys, "argv", ["sample", *words]),
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
    ):
        try:
            main()
        except _Parsed as parsed:
            return parsed.args[0]
    raise AssertionError(f"{main} parsed no arguments")


def _parse_as_lerobot(main, words):
    """Its flags come from a dataclass, and it would go on to build that and to connect."""
    from draccus.argparsing import ArgumentParser

    with mock.patch.object(ArgumentParser, "_postprocessing", side_effect=_Parsed(None)):
        return parse_only(main, words)


if __name__ == "__main__":
    program, *words = sys.argv[1:]
    parse = _parse_as_lerobot if program.startswith("lerobot-") else parse_only
    parse(entry_points(group="console_scripts")[program].load(), words)
