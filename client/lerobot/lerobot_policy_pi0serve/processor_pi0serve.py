"""The checkpoint's processors run on the server. Only `--rename_map` applies here."""

from typing import Any

from lerobot.processor import RenameObservationsProcessorStep
from lerobot.processor.factory import make_policy_processor_pipelines


def make_pi0serve_pre_post_processors_from_pretrained(
    preprocessor_overrides: dict[str, Any] | None = None, **_: Any
) -> Any:
    renaming = (preprocessor_overrides or {}).get("rename_observations_processor", {})
    return make_policy_processor_pipelines([RenameObservationsProcessorStep(**renaming)], [])
