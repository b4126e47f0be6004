"""A policies file that changes under a running server."""

import json
import re

from testkit.server_process import http_get


class PoliciesFile:
    def __init__(self, path):
        self.path = path

    def write(self, **entries):
        """An entry may be just a checkpoint's name."""
        document = {
            name: entry if isinstance(entry, dict) else {"checkpoint": entry}
            for name, entry in entries.items()
        }
        self.path.write_text(json.dumps(document, default=str))
        return self.path


def with_canary(checkpoint, canary, share):
    return {"checkpoint": checkpoint, "canary": {"checkpoint": canary, "share": share}}


def loaded(metrics_url):
    """The name, fingerprint and role of each checkpoint that a server has."""
    series = r'^pi0_policy_info.*fingerprint="(.*)",name="(.*)",policy=.*role="(.*)"'
    found = re.findall(series, http_get(f"{metrics_url}/metrics")[1], re.MULTILINE)
    return {(name, fingerprint, role) for fingerprint, name, role in found}
