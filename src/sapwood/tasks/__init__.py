"""Where the trainer's rollouts come from. Subclass `Task` to put anything else through the same loop."""

from sapwood.tasks.base import Draw, Outcome, Task

__all__ = ["Draw", "Outcome", "Task"]
