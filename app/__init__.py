"""The server: `service` has what requests mean, `http` carries them, and `watch` imports models."""

from ._serve import create_app, serve
from ._settings import Settings

__all__ = ["Settings", "create_app", "serve"]
