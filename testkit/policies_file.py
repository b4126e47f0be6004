"""A policies file that changes under a running server."""

import json

from prometheus_client.parser import text_string_to_metric_families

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
    lines = http_get(f"{metrics_url}/metrics")[1].splitlines(keepends=True)
    text = "".join(line for line in lines if line.startswith("pi0_policy_info"))
    found = [s.labels for family in text_string_to_metric_families(text) for s in family.samples]
    return {(labels["name"], labels["fingerprint"], labels["role"]) for labels in found}
