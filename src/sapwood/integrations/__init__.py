"""sapwood's parts inside other frameworks."""

from sapwood.integrations import verl

__all__ = ["verl"]
