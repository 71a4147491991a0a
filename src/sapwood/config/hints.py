"""What to say of an unknown key. It names another key only if that is a slip away, or is known to mean the same."""

import tomllib
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from sapwood.errors import printable, suggest

# A word in any other table is about that table's subject: `teacher.temperature` is not the temperature of sampling.
_GENERAL_TABLES = {
    *(
        "algorithm",
        "model",
        "data",
        "sampling",
        "loss",
        "advantage",
        "filter",
        "kl",
        "optim",
        "update",
        "policy",
        "log",
    ),
    *("actor_rollout_ref", "actor", "rollout", "trainer", "fsdp_config", "kl_ctrl", "policy_loss", "multi_turn"),
    *("filter_groups", "optimizer", "train", "training", "generation", "grpo", "args"),
}
# verl's names for models other than the policy.
_OTHER_MODELS = {"ref", "critic", "reward_model", "teacher_model", "val_kwargs"}
# The keys that such a table has its own version of.
_OWN_VERSIONS = {
    "critic": {"optim.lr": "critic.lr"},
    "eval": {"sampling.n": "eval.n", "sampling.max_new_tokens": "eval.max_new_tokens"},
}


@cache
def equivalents() -> dict[str, str]:
    """From the end of a dotted key to sapwood's key for it, or to a sentence."""
    table = tomllib.loads(Path(__file__).with_name("hints.toml").read_text(encoding="utf-8"))
    return {key: meaning for meaning, keys in table.items() for key in keys}


def unknown_key(key: str, value: Any, known: Collection[str]) -> str:
    """The message for a `key` that is not among the `known` dotted keys."""
    table, _, word = key.rpartition(".")
    siblings = {other.rpartition(".")[2]: other for other in known if other.rpartition(".")[0] == table}
    path = key.split(".")
    while isinstance(value, Mapping) and value:  # a table is shown with a key in it, as it is typed after --set
        inner, value = next(iter(value.items()))
        path.append(str(inner))
    whole = ".".join(path)

    endings = [".".join(path[start:]) for start in range(len(path) - 1)]
    meant = next((equivalents()[end] for end in endings if end in equivalents() and _keeps_subject(end, path)), None)
    if meant is None and (slip := next((other for other in siblings if _is_slip(word, other)), None)):
        corrected = siblings[slip] + whole.removeprefix(key)
        meant = corrected if corrected in known else siblings[slip]
    if meant is None:
        meant = equivalents().get(path[-1]) or _same_word(path[-1], known)
        if meant is not None and not _GENERAL_TABLES.issuperset(path[:-1]):
            meant = _OWN_VERSIONS.get(whole.rpartition(".")[0], {}).get(meant)
    if meant is None:
        return f"Unknown key `{printable(whole):.100}`. {suggest('', siblings.values())}"
    return f"Unknown key `{printable(whole):.100}`. " + (meant if " " in meant else f"Did you mean `{meant}`?")


def _keeps_subject(ending: str, path: list[str]) -> bool:
    return _OTHER_MODELS.intersection(path) <= set(ending.split("."))


def _same_word(word: str, known: Collection[str]) -> str | None:
    """The one key in another table with this name. A single word, such as `shuffle`, says too little."""
    same = [other for other in known if other.rpartition(".")[2] == word]
    return same[0] if len(same) == 1 and "_" in word else None


def _is_slip(typed: str, meant: str) -> bool:
    """Whether they differ by one letter or one swap, or by two in a long word."""
    typed = typed.lower().replace("-", "_")
    allowed = 0 if len(typed) < 2 else 1 if len(meant) < 9 else 2
    are_opposites = {"min", "max"} <= {*typed.split("_"), *meant.split("_")}
    return not are_opposites and _is_within(typed, meant, allowed) and (len(meant) > 2 or meant in (typed, typed[::-1]))


def _is_within(one: str, other: str, edits: int) -> bool:
    if abs(len(one) - len(other)) > edits:
        return False
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    if one == other or not edits:
        return one == other
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[:2][::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(*rest, edits - 1) for rest in rests)
