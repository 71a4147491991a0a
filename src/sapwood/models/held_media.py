"""Images that reach over several pieces of a row. Each piece would otherwise run the vision tower over all of them."""

from collections.abc import Callable, Hashable

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sapwood.models.prefix import Prefix


class HeldMedia:
    """While any piece is held, it keeps the tower's features, with their graph, and adds up their gradients."""

    def __init__(self) -> None:
        self._pieces = 0
        self._encoded: dict[Hashable, tuple[Tensor, Prefix]] = {}

    def features(self, key: Hashable, encode: Callable[[], Tensor]) -> Tensor:
        if not self._pieces:
            return self._encoded[key][0] if key in self._encoded else encode()
        if key not in self._encoded:
            with saved_tensors_hooks(Tensor.detach, lambda x: x):  # the piece around it saves nothing
                features = encode()
            self._encoded[key] = features, Prefix({key: features})
        return self._encoded[key][1].last(key)

    def hold(self) -> None:
        self._pieces += 1

    def release(self) -> list[Tensor]:
        """Before a piece is computed again. For the outermost one, it gives losses that carry all the gradients."""
        self._pieces -= 1
        return [] if self._pieces else [held.loss_through(held) for _, held in self._encoded.values()]

    def free(self) -> None:
        """After that."""
        if not self._pieces:
            self._encoded.clear()
