"""API keys, which come from the environment alone."""

import os

from groupwise.config.schema import OutsideConfig
from groupwise.errors import UsageError
from groupwise.secrets import hide


def api_key(name: str, settings: OutsideConfig) -> str | None:
    if not (variable := settings.api_key_env):
        return None
    key, place = os.environ.get(variable, "").strip(), f"outside.{name}.api_key_env"
    if not key:
        raise UsageError(f"{place}: the environment variable {variable} is not set.")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{place}: {variable} holds a line break or another character that no API key has.")
    hide(key)
    return key
