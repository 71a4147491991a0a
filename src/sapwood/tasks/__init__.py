"""Where the trainer's rollouts come from. Subclass `Task` to put anything else through the same loop."""

from sapwood.tasks.base import Draw, Task
from sapwood.tasks.outcomes import Outcome, Sample

__all__ = ["Draw", "Outcome", "Sample", "Task"]
