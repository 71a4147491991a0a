"""A run's settings. Nothing here imports torch, so a mistake in them is reported at once."""

from sapwood.config.loading import load_config, recipes
from sapwood.config.schema import Choice, Config
from sapwood.config.section import Section

__all__ = ["Choice", "Config", "Section", "load_config", "recipes"]
