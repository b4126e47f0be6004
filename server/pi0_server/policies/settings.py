"""The settings that say which checkpoint to load, and how to run it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from pi0_client.wire import names
from pi0_model.recipe import RtcMode

# These fit one checkpoint. The others say how to run any, so they can be defaults for all.
OF_ONE_CHECKPOINT = (
    *("checkpoint", "tokenizer", "action_tokenizer", "config", "norm_stats", "base_checkpoint"),
    *("recipe", "num_steps", "rtc"),
)


def normalize_name(name: str) -> str:
    """For a name from the wire. One that is far too long is cut short."""
    return names.in_one_form(name[: 8 * names.LONGEST_ROBOT_NAME])


def read_policy_name(written: str) -> str:
    if not (name := names.read_policy_name(written)).isprintable():
        raise ValueError("a policy's name must be printable text")
    return name


class PolicySettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    checkpoint: str = Field("", description="A folder, a Hub id[@revision], a gs:// URL, or demo.")
    tokenizer: str | None = Field(
        None,
        description="A .model file, its URL, or a Hugging Face folder. Unset: the checkpoint's "
        "own, or else PaliGemma's is downloaded.",
    )
    action_tokenizer: str | None = Field(
        None, description="π0-FAST's: a folder or a Hub id. Unset: the one that it trained with."
    )
    config: str | None = Field(None, description="The openpi config that it was trained with.")
    norm_stats: Path | None = Field(
        None,
        description="openpi's norm_stats.json, a LeRobot dataset's stats.json, or a folder above "
        "one. Unset: the checkpoint's.",
    )
    base_checkpoint: str | None = Field(
        None, description="What a PEFT adapter was trained on. Unset: the one that it names."
    )
    bucket_credentials: str = Field(
        "anon", description="For gs://: anon, google_default, or a service account's key file."
    )
    recipe: Path | None = Field(None, description="A JSON file that overrides recipe fields.")
    num_steps: int | None = Field(None, description="Denoising steps. Unset: the checkpoint's.")
    rtc: RtcMode | None = Field(
        None,
        description="Real-time chunking. Unset: the saved mode; else trained if the checkpoint "
        "was; else guided.",
    )

    device: str = Field("auto", description="auto, cpu, cuda or cuda:N.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="For the large matrix products. auto is bfloat16 where that is faster."
    )
    fp8: bool = Field(
        False, description="The prefix's MLPs in FP8: faster from Ada on, but it changes actions."
    )
    fp8_vision: bool = Field(
        False, description="--fp8, and SigLIP's MLPs too. That changes actions about twice as much."
    )
    int8: bool = Field(
        False, description="A CPU's matrix products in 8 bits: faster, but it changes actions."
    )
    compile: bool | None = Field(
        None, description="Use torch.compile and our kernels. Unset: on a GPU, or with --int8."
    )
    max_batch: int | None = Field(
        None, ge=1, le=64, description="Requests in one batch. Unset: 8 on a GPU, 1 on a CPU."
    )

    @property
    def fingerprint_suffix(self) -> str:
        """Eight bits change the actions, so such a replica is not the same policy."""
        modes = {"-fp8-vision": self.fp8_vision, "-fp8": self.fp8, "-int8": self.int8}
        return next((suffix for suffix, is_on in modes.items() if is_on), "")
