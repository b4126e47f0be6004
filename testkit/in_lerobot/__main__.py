"""Run commands' real entry points one after another, since importing LeRobot takes seconds."""

import contextlib
import io
import json
import sys
import traceback
from importlib.metadata import entry_points
from pathlib import Path

from testkit.in_lerobot import robots, simulated

HELPERS = {"write-demo": simulated.write_demo, "time-chunks": simulated.time_chunks}


def run(name, *words):
    sys.argv, printed = [name, *words], io.StringIO()
    robots.SEEN.clear()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            if name in HELPERS:
                returned = HELPERS[name](*words)
            else:
                with robots.watched():
                    returned = entry_points(group="console_scripts")[name].load()()
        except SystemExit as end:
            returned = end.code
        except Exception:
            returned = traceback.format_exc()
    return {"returned": returned, "printed": printed.getvalue(), **robots.SEEN}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    commands = json.loads((folder / "commands.json").read_text())
    results = {label: run(*words) for label, words in commands.items()}
    (folder / "results.json").write_text(json.dumps(results))
