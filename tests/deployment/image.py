"""The Dockerfile, followed without Docker: python -m tests.deployment.image FOLDER

It runs the build stage's own steps under FOLDER, which takes 6 GB, and then the entry point with
the image's environment. It needs what the base image has: Python 3.14 as `python`, and g++.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from testkit.server_process import ServerProcess
from tests.deployment.tools import ROOT


def instructions():
    text = re.sub(r"\\\n|^#.*", "", (ROOT / "docker/Dockerfile").read_text(), flags=re.MULTILINE)
    return [tuple(line.split(maxsplit=1)) for line in text.splitlines() if line.strip()]


def under(folder, text):
    return re.sub(r"(?<![\w/])/(opt/pi0|source|cache|etc/pi0|checkpoints)\b", rf"{folder}/\1", text)


def environment(folder):
    settings = under(folder, dict(instructions())["ENV"]).replace("$PATH", os.environ["PATH"])
    return dict(setting.split("=", 1) for setting in shlex.split(settings))


def build(folder):
    included = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    steps = instructions()
    for verb, rest in steps[1 : [verb for verb, _ in steps].index("FROM", 1)]:
        print(verb, rest, flush=True)
        if verb == "RUN":
            subprocess.run(under(folder, rest), shell=True, check=True)
            continue
        source, target = under(folder, rest).split()
        copies = (
            {name: Path(target, name) for name in included}
            if source == "."
            else {source: Path(target)}
        )
        for name, to in copies.items():
            to.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, to)


def start(folder):
    (cache := folder / "cache").mkdir()
    (cache / "tokens").write_text("only-for-this-rehearsal")
    os.chdir(cache)
    variables, command = environment(folder), json.loads(dict(instructions())["ENTRYPOINT"])
    flags = ["--checkpoint", "demo", "--compile", "--host", "127.0.0.1", "--token-file", "tokens"]
    with ServerProcess(*flags, env=variables, command=command, echo=True) as server:
        load = ["pi0-load", server.address, "--token-file", "tokens", "--seconds", "3", "--json"]
        report = json.loads(subprocess.check_output(load, env=os.environ | variables))
    if not (report["chunks"] and any((cache / "inductor").iterdir())):
        sys.exit("the server gave no chunk, or kept no compiled code in its cache")


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve())
    start(Path(sys.argv[1]).resolve())
