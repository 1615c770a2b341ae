"""The config objects of other libraries, saved as plain values. None of them is imported here."""

from __future__ import annotations

import copy
import sys
from abc import ABC, abstractmethod
from typing import Any

from polyaccel.checkpoint.format.values import PLAIN_TYPES


class Config(ABC):
    """How one library's configs become dicts and lists, and are made from them again."""

    @abstractmethod
    def values(self, config: Any) -> Any:
        """The config's contents."""

    @abstractmethod
    def rebuild(self, template: Any, values: Any) -> Any:
        """A new config like `template`. It raises the library's own error for wrong values."""


class _OmegaConf(Config):
    """Interpolations stay as they are written: resolving one may read a secret."""

    def values(self, config: Any) -> Any:
        return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)

    def _assign(self, config: Any, values: Any) -> None:
        """Key by key, so that a structured config keeps its classes and checks its types."""
        library = sys.modules["omegaconf"]
        own = self.values(config)
        with library.flag_override(config, ["readonly", "struct"], False):
            if not isinstance(own, dict):
                config[:] = values
                return
            for key in own.keys() - values.keys():
                del config[key]
            for key, value in values.items():
                if isinstance(value, dict) and isinstance(own.get(key), dict):
                    self._assign(config[key], value)
                elif isinstance(value, str | int) and value != "???" and own.get(key) is None:
                    config.merge_with({key: value})  # It converts to the declared type.
                else:
                    config[key] = value

    def rebuild(self, template: Any, values: Any) -> Any:
        config = copy.deepcopy(template)
        self._assign(config, values)
        return config


class _Pydantic(Config):
    def _storable(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._storable(child) for key, child in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._storable, value))
        if isinstance(value, PLAIN_TYPES) or hasattr(value, "get_secret_value"):
            return value
        if type(value).__module__.startswith(("pydantic", "ipaddress")):  # URLs and the like.
            return str(value)
        return value

    def values(self, config: Any) -> Any:
        return self._storable(config.model_dump(round_trip=True, by_alias=False))

    def rebuild(self, template: Any, values: Any) -> Any:
        fields = type(template).model_fields
        if isinstance(values, dict):
            unsaved = {name: getattr(template, name) for name in fields if fields[name].exclude}
            values = unsaved | values
        return type(template).model_validate(values, strict=False, by_alias=False, by_name=True)


class _ConfigDict(Config):
    """Of ml_collections."""

    def values(self, config: Any) -> Any:
        return config.to_dict()

    def _assign(self, config: Any, values: dict[str, Any], computed: bool) -> None:
        fields = dict(config.items(preserve_field_references=True))
        for key in set(config) - values.keys():
            del config[key]
        for key, value in values.items():
            own = config.get(key)
            if isinstance(value, dict) and isinstance(own, type(config)):
                self._assign(own, value, computed)
            elif bool(getattr(fields.get(key), "_ops", None)) != computed:
                continue
            elif key not in config or not isinstance(own, PLAIN_TYPES) or own != value:
                config[key] = value  # Assigning an equal value would cut a lazy reference.

    def rebuild(self, template: Any, values: Any) -> Any:
        if hasattr(template, "as_configdict"):  # It is frozen.
            return type(template)(self.rebuild(template.as_configdict(), values))
        config = copy.deepcopy(template)
        with config.unlocked(), config.ignore_type():
            for computed in (False, True):  # Lazy fields follow the others, and so go last.
                self._assign(config, values, computed)
        return config


class _MMEngine(Config):
    def values(self, config: Any) -> Any:
        return config.to_dict()

    def rebuild(self, template: Any, values: Any) -> Any:
        return type(template)(values)


_CLASSES: dict[tuple[str, str], Config] = {
    ("omegaconf", "Container"): _OmegaConf(),
    ("pydantic", "BaseModel"): _Pydantic(),
    ("ml_collections", "ConfigDict"): _ConfigDict(),
    ("mmengine", "Config"): _MMEngine(),
}


def config_for(cls: type) -> Config | None:
    """How instances of `cls` are saved, if they are configs."""
    keys = ((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
    config = next((_CLASSES[key] for key in keys if key in _CLASSES), None)
    return None if isinstance(config, _Pydantic) and not hasattr(cls, "model_dump") else config
