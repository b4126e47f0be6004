"""A recipe in the making: values from a reader, the user's overrides, and the origin of each."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Literal, get_type_hints

from pi0_model.errors import SetupError
from pi0_model.recipe.recipe import Recipe
from pi0_model.typed_json import convert, read_object, refuse_unknown

FORMAT_VERSION = 1
_FIELDS = get_type_hints(Recipe)
# Keys of a recipe file that answer a reader's question instead of setting a field.
_ANSWERS = {
    "format_version": int,
    "lerobot_version": str | None,
    "openpi_config": str | None,
    "lora_scale": float,
    "ignored_settings": tuple[str, ...],
}


class Draft:
    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._overrides: dict[str, Any] = {}
        self.origins = dict.fromkeys(_FIELDS, "assumed")

    def override_from(self, path: Path) -> None:
        values = read_object(path)
        version = values.get("format_version", FORMAT_VERSION)
        if convert(version, int, f"{path}: format_version") != FORMAT_VERSION:
            raise SetupError(f"{path} has format_version {version!r}; upgrade pi0-serve to read it")
        refuse_unknown(values, _FIELDS | _ANSWERS, str(path))
        for name, value in values.items():
            self.override(name, value, str(path))

    def override(self, name: str, value: Any, origin: str) -> None:
        self._overrides[name] = convert(value, (_FIELDS | _ANSWERS)[name], f"{origin}: {name}")
        self.origins[name] = f"set by {origin}"

    def overridden(self, name: str) -> bool:
        return name in self._overrides

    def get(self, name: str) -> Any:
        return (self._values | self._overrides).get(name)

    @property
    def gives_statistics(self) -> bool:
        """Whether the user's recipe replaces all that the checkpoint has."""
        return self.overridden("state_statistics") and self.overridden("action_statistics")

    @property
    def selected_dim(self) -> int:
        """This and `model_sees_state` are as in `Recipe`, from the values so far."""
        return len(self.get("state_indices") or ()) or self.get("state_dim") or 0

    @property
    def model_sees_state(self) -> bool:
        return self.get("policy") == "pi0" or self.get("state_in_prompt") is not False

    def set(self, how: Literal["read", "preset"], origin: str, **values: Any) -> None:
        for name, value in values.items():
            self._values[name] = convert(value, _FIELDS[name], f"{origin}: {name}")
            if not self.overridden(name):
                self.origins[name] = f"{how} from {origin}"

    def finish(self) -> Recipe:
        values = self._values | self._overrides
        needed = (f.name for f in dataclasses.fields(Recipe) if f.default is dataclasses.MISSING)
        if missing := [name for name in needed if name not in values]:
            raise SetupError(f"the recipe does not give {', '.join(missing)}")
        return Recipe(**{name: value for name, value in values.items() if name in _FIELDS})


def recipe_json(recipe: Recipe) -> str:
    """A recipe file that sets every field."""
    return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(recipe)})
