"""Failures of one rank, and which of them the others can be told of."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType

# While one rank is in these, the others may wait in a collective call on tensors, where no message reaches them.
_LOCKSTEP = (
    "sapwood.learner",
    "sapwood.parallel",
    "torch.distributed.distributed_c10d",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
)


def is_in_lockstep(frames: Iterable[FrameType]) -> bool:
    """It goes by the stack, as users' code and the learner call each other: a task may score, and a loss is called."""
    return any(frame.f_globals.get("__name__", "").startswith(_LOCKSTEP) for frame in frames)


@dataclass(frozen=True)
class Leaving:
    """What a rank that has failed sends in place of the value that the others gather next."""

    kind: type[BaseException]
    message: str


@dataclass
class Failures:
    """What has gone wrong in one `on_shared_error` block."""

    #: The errors that all ranks are known to have raised.
    shared: list[BaseException] = field(default_factory=list)
    #: Set once a rank has left the block. Each gather in it then raises this, and sends nothing.
    relayed: BaseException | None = None

    def is_shared(self, error: BaseException) -> bool:
        return any(cause is one for cause in _causes(error) for one in self.shared)

    def can_announce(self, error: BaseException) -> bool:
        """Whether the other ranks' next collective call is sure to be a gather of objects."""
        frames = (frame for cause in _causes(error) for frame, _ in traceback.walk_tb(cause.__traceback__))
        return self.is_shared(error) or not is_in_lockstep(frames)


def _causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error is not None and not any(error is cause for cause in causes):
        causes.append(error)
        error = error.__cause__
    return causes
