"""Mistakes in flags and variables that would otherwise pass in silence. No value is ever shown."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

from pi0_server.settings import Settings, is_from_kubernetes

# Losing one of these opens the door, so an empty one does not count as unset.
_GUARDS = ("TOKEN_FILE", "OPERATOR_TOKEN_FILE", "TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA")
# A later value may override an earlier one, as a chart's extra arguments do, but not for these.
_ONLY_ONCE = (
    *("--checkpoint", "--base-checkpoint", "--config", "--recipe", "--norm-stats", "--tokenizer"),
    *("--action-tokenizer", "--token-file", "--tls-cert", "--tls-key", "--tls-client-ca"),
    *("--operator-token-file", "--policies", "--policy-name"),
)


def find_slips(arguments: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    flags = list(_flags(arguments))
    slips = [f"{flag} is empty; give it a value, or leave it out" for flag, v in flags if not v]
    slips += [
        f"{flag} is given more than once, with different values"
        for flag in _ONLY_ONCE
        if len({value for name, value in flags if name == flag}) > 1
    ]
    return slips + [slip for variable in environment.items() if (slip := _slip_in(*variable))]


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag that has a value, with that value."""
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        flag, equals, value = argument.partition("=")
        if flag.startswith("--") and (equals or not following.startswith("--")):
            yield flag, (value if equals else following).strip()


def _slip_in(name: str, value: str) -> str | None:
    settings = [f"PI0_{field.upper()}" for field in Settings.model_fields]
    if name.upper() in settings:
        is_empty_guard = name.upper().removeprefix("PI0_") in _GUARDS and not value.strip()
        return f"{name} is empty; give it a value, or unset it" if is_empty_guard else None
    # Such as a byte-order mark or "export ", which an environment file leaves on a name.
    bare = re.sub(r"^([^A-Z0-9_]|EXPORT )+", "", name.upper())
    is_ours = re.match(rf"PI0[_-]|PI(O_|_|0)({'|'.join(_GUARDS)})$", bare)
    if not is_ours or is_from_kubernetes(name, value):
        return None
    meant = difflib.get_close_matches(bare, settings, 1)
    return f"the variable {name!a} is no setting" + (f"; is it {meant[0]}?" if meant else "")
