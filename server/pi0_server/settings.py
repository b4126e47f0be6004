"""Every setting, as a flag or as a PI0_* environment variable."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from pi0_client.recording.recorder import DEFAULT_MEGABYTES
from pi0_server.policies.settings import OF_ONE_CHECKPOINT, PolicySettings, read_policy_name


def is_from_kubernetes(name: str, value: str) -> bool:
    """A pod gets variables named after each Service, such as PI0_PORT=tcp://10.0.0.1:50051."""
    if name.upper().endswith("PORT") and re.match(r"(tcp|udp|sctp)://", value):
        return True
    return bool(re.search(r"_SERVICE_(HOST|PORT(_\w+)?)$|_PORT_\d+_(TCP|UDP|SCTP)(_\w+)?$", name))


class Settings(BaseSettings, PolicySettings):
    """Serve π0, π0.5 and π0-FAST checkpoints over gRPC.

    Each flag is also an environment variable, such as PI0_METRICS_PORT. A flag wins.
    --version prints the version and exits.
    """

    model_config = SettingsConfigDict(
        env_prefix="PI0_",
        frozen=True,
        cli_prog_name="pi0-serve",
        cli_kebab_case=True,
        cli_implicit_flags=True,
        cli_hide_none_type=True,
        cli_exit_on_error=False,
    )

    policy_name: str = Field("", description="What robots may call the policy of --checkpoint.")
    policies: Path | None = Field(
        None, description="In place of --checkpoint: a JSON file of named ones. Changes apply live."
    )
    keep_old_seconds: float = Field(
        600, ge=0, description="How long robots may keep a checkpoint that --policies has lost."
    )
    check: bool = Field(False, description="Read each checkpoint, print its recipe and exit.")

    host: str = Field("127.0.0.1", description="The address that all ports listen on.")
    port: int = Field(50051, ge=0, le=65535, description="gRPC. 0 takes a free port.")
    metrics_port: int = Field(9464, ge=0, le=65535, description="/metrics, /healthz and /readyz.")
    openpi_port: int | None = Field(
        None, ge=0, le=65535, description="openpi's websocket protocol, usually 8000. Unset: off."
    )
    token_file: Path | None = Field(
        None, description="A line is TOKEN or NAME: TOKEN. Changes apply at once."
    )
    operator_token_file: Path | None = Field(
        None, description="The same, for those who may list, hold and resume robots."
    )
    tls_cert: Path | None = Field(None, description="The server's certificate chain, as PEM.")
    tls_key: Path | None = Field(None, description="Its private key.")
    tls_client_ca: Path | None = Field(
        None, description="Serve only robots whose certificates this authority signed."
    )
    allow_anonymous: bool = Field(
        False, description="Listen beyond loopback with no tokens or client certificates."
    )

    record: Path | None = Field(None, description="Record requests and chunks in this folder.")
    record_megabytes: float = Field(
        DEFAULT_MEGABYTES, description="Past this size, the oldest recordings are deleted."
    )

    drain_seconds: float = Field(
        10, ge=0, description="After SIGTERM, how long robots get to move to another replica."
    )
    log_format: Literal["text", "json"] = Field("text", description="json is one object a line.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="debug adds the traceback of a failed start."
    )

    @model_validator(mode="before")
    @classmethod
    def _without_noise(cls, given: dict[str, Any]) -> dict[str, Any]:
        """An environment file from Windows leaves a carriage return on each value."""
        stripped = {k: v.strip() if isinstance(v, str) else v for k, v in given.items()}
        return {
            name: value
            for name, value in stripped.items()
            if value != "" and not is_from_kubernetes(name, str(value))
        }

    @field_validator("policy_name")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        return name and read_policy_name(name)

    @model_validator(mode="after")
    def _says_what_to_serve(self) -> "Settings":
        if not (self.checkpoint or self.policies):
            raise ValueError("give --checkpoint or --policies")
        keys = ("policy_name", *OF_ONE_CHECKPOINT) if self.policies else ()
        if flags := [flag_for(key) for key in keys if getattr(self, key) not in (None, "")]:
            raise ValueError(
                f"with --policies, {' and '.join(flags)} can be given only in that file, for "
                "each policy; remove the flag, or its PI0_ variable"
            )
        return self


def flag_for(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"
