"""The load-time comparison: each shortcut against the untouched model, on two rows of eight tokens, in fp32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sapwood.models.attention import TreeAttend
from sapwood.models.continuation import Continuation
from sapwood.models.heads import fused_form
from sapwood.models.layouts import INSPECTED, Obstacle, check_configuration, takes_padding
from sapwood.models.prefix import Prefix
from sapwood.models.swaps import replaced
from sapwood.models.traits import HeadForm, Traits
from sapwood.plan import RangeMask, plan_passes
from sapwood.policies.precision import in_fp32
from sapwood.rollouts import Rollouts

if TYPE_CHECKING:
    from sapwood.policies.language import LanguagePolicy

_LENGTH, _SHARED = 8, 4
# Of any one token's outputs. Rounding reaches about 1e-5 in a deep model; a misplaced token costs 1e-3 and more.
_TOLERANCE = 3e-4
# Large biases of queries and keys, as in Qwen2, give scores in the thousands, and the model's own attention then
# rounds by more than that. A shortcut rounds as much, but elsewhere. Past the second number, faults could hide in it.
_TIMES_OWN_ROUNDING, _MOST_TOLERANCE = 4, 5e-3


def examine(policy: LanguagePolicy, sharing: bool) -> Traits:
    """Tries the fastest way to do each thing, and keeps the first that is right. `sharing`: try the tree at all."""
    devices = [policy.device] if policy.device.type == "cuda" else []
    with torch.no_grad(), torch.random.fork_rng(devices), in_fp32(policy):
        trial = _Trial(policy)
        trial.first(trial.heads(), lambda: trial.compare("rows"))
        trial.share(sharing)
        if policy.traits.obstacle or not policy.traits.holds or (policy.media.tokens and not policy.media.shares):
            padded = [{"cache": "padded"}] if takes_padding(policy.model, policy.traits.obstacle) else []
            trial.first([*padded, {"cache": "equal"}, {"cache": "none"}], trial.compare_cache)
    return policy.traits


class _Trial:
    def __init__(self, policy: LanguagePolicy) -> None:
        self._policy = policy
        policy.traits = Traits(HeadForm("whole", 0), fused=False)
        # Token 0 is often padding, with no embedding.
        ordinary = np.setdiff1d(np.arange(1, min(policy.vocabulary, 1000)), list(policy.media.tokens.values()))
        self._ids = np.resize(np.random.default_rng(0).permutation(ordinary if len(ordinary) > 1 else 2), (2, _LENGTH))
        self._ids[1, :_SHARED] = self._ids[0, :_SHARED]
        if self._ids[1, _SHARED] == self._ids[0, _SHARED]:  # in a vocabulary of a few tokens
            self._ids[1, _SHARED] += 1
        self._ids %= policy.vocabulary
        # Work is spared where no output is read, which has to be right too.
        self._scored = np.tile(np.arange(_LENGTH - 1) >= 2, (2, 1))
        rows = zip(self._ids, self._scored, strict=True)
        self._batch = Rollouts.from_rows({"prompt": ids[:1], "response": ids[1:], "mask": mask} for ids, mask in rows)
        self._logits, self._hidden = self._plain()
        own_rounding = 0.0
        with suppress(RuntimeError), _AttentionInFloat64():  # a model may insist on kernels that have no float64
            error, spread, _ = _distances(self._logits, self._plain()[0])
            own_rounding = float((error / spread).nan_to_num(0, 0, 0).max())
        self._tolerance = min(max(_TOLERANCE, _TIMES_OWN_ROUNDING * own_rounding), _MOST_TOLERANCE)

    def _plain(self) -> tuple[Tensor, Tensor | None]:
        """[2, L, V] logits and, if the output layer is called in the usual way, its [2, L, D] input."""
        policy, seen = self._policy, list[Tensor]()
        layer = policy.model.get_output_embeddings()
        with policy.running(), ExitStack() as stack:
            for config in policy.text_configs():
                if "flash" in str(config._attn_implementation):  # it has no fp32
                    stack.enter_context(replaced(config, "_attn_implementation_internal", "eager"))
            if isinstance(layer, nn.Module):
                stack.enter_context(layer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[:1])))
            try:
                outputs = [policy.model(input_ids=policy.send(ids[None]), use_cache=False) for ids in self._ids]
            except (TypeError, ValueError, AttributeError, IndexError) as error:
                raise ValueError(f"{type(policy.model).__name__} does not run on token ids alone: {error}") from error
        logits = torch.cat([output.logits for output in outputs])
        if logits.shape[:-1] != self._ids.shape:
            raise ValueError(f"{type(policy.model).__name__} does not give one row of logits for each token.")
        return logits, torch.cat(seen) if [x.shape[:-1] for x in seen] == [(1, _LENGTH)] * 2 else None

    def first(self, options: Any, compare: Callable[[], None]) -> str | None:
        """Gives the policy the first of these changes to its traits that passes, or else the last and why it fails."""
        start, failure = self._policy.traits, None
        for changes in options:
            self._policy.traits = replace(start, **changes)
            try:
                with self._policy.running():
                    compare()
                return None
            except Obstacle as error:
                failure = str(error)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a model can fail in any way at what it was not written for
                failure = f"it fails on a tree of tokens ({type(error).__name__}: {' '.join(str(error).split()):.100})"
        return failure

    def heads(self) -> Iterator[dict[str, Any]]:
        policy, forms = self._policy, [HeadForm("whole", self._logits.shape[-1])]
        if self._hidden is not None:
            forms.insert(0, HeadForm("own", self._logits.shape[-1], self._hidden.shape[-1]))
            with policy.running(), suppress(RuntimeError, TypeError):
                forms[:0] = filter(None, [fused_form(policy.model, policy.send(self._ids[:1, :3]), forms[0])])
        return ({"head": form, "side_by_side": together} for together in (True, False) for form in forms)

    def share(self, wanted: bool) -> None:
        policy = self._policy
        obstacle = self.first([{}], self._inspect) or (None if wanted else "no other layout was tried")
        obstacle = obstacle or self.first([{"fused": True}, {"fused": False}], lambda: self.compare("tree"))
        if obstacle:
            policy.traits = replace(policy.traits, obstacle=obstacle, fused=False)
        else:
            self.first([{}, {"holds": False}], self._compare_held_states)

    def compare(self, layout: str) -> None:
        policy = self._policy
        scored = policy.send(self._scored)
        logits = self._logits[:, :-1][scored]
        hidden = None if self._hidden is None or policy.traits.head.path == "whole" else self._hidden[:, :-1][scored]
        max_tokens = 2 * _LENGTH if layout != "rows" or policy.traits.side_by_side else 1
        for work in plan_passes(self._batch, np.arange(2), layout, max_tokens):
            features = policy.features(work, self._batch, None)
            sources, places = policy.send(features.sources), policy.send(work.scored)
            states = features.hidden if features.logits is None else features.logits
            self._require_close(features.head.logits(states[sources]), logits[places])
            if hidden is not None:
                self._require_close(features.hidden[sources, : hidden.shape[-1]], hidden[places])

    def _inspect(self) -> None:
        """Reads every layer's mask and arguments, in a row whose last token stands as far out as the model goes."""
        policy, model = self._policy, self._policy.model
        check_configuration(model)
        positions = np.arange(_LENGTH)
        positions[-1] = max(_LENGTH, getattr(model.config.get_text_config(), "max_position_embeddings", 0) or 0) - 1
        ids, attend = policy.send(self._ids[:1]), self._chain(0, _LENGTH)
        inputs = {
            "input_ids": ids,
            "position_ids": policy.send(positions[None]),
            "attention_mask": torch.ones_like(ids),
        }
        read = np.arange(_LENGTH - 1)
        output = policy.run(inputs, attend, read, implementation=INSPECTED)
        if not attend.states:
            raise Obstacle("its attention does not go through transformers' attention interface")
        self._require_close(policy.logits(output, read), self._logits[0, :-1])

    def _chain(self, start: int, stop: int, prefix: Prefix | None = None) -> TreeAttend:
        return TreeAttend(RangeMask(np.arange(stop), np.full(stop, stop), np.arange(stop), start), prefix, record=True)

    def _compare_held_states(self) -> None:
        """A prefix's keys and values, then a pass of one token: what held prefixes and the sampler rest on."""
        policy, prefix = self._policy, None
        for start, stop in ((0, _SHARED), (_SHARED, _SHARED + 1)):
            inputs = {"input_ids": self._ids[:1, start:stop], "position_ids": np.arange(start, stop)[None]}
            attend, read = self._chain(start, stop, prefix), np.arange(stop - start)
            output = policy.run({name: policy.send(x) for name, x in inputs.items()}, attend, read)
            self._require_close(policy.logits(output, read), self._logits[0, start:stop])
            prefix = Prefix(attend.take_states(), prefix)

    def compare_cache(self) -> None:
        policy = self._policy
        if policy.traits.cache == "none":
            return
        lengths = np.array([_SHARED + 1, 2 if policy.traits.cache == "padded" else _SHARED + 1])
        rows = np.arange(2)
        continuation = Continuation(policy, [self._ids[row, : lengths[row]] for row in rows], None, policy.head())
        self._require_close(continuation.start(), self._logits[rows, lengths - 1])
        for step, parents in enumerate(map(np.array, ([1, 0, 1], [0, 1, 2], [1, 2]))):
            rows = rows[parents]
            at = lengths[rows] + step
            self._require_close(continuation.advance(parents, self._ids[rows, at]), self._logits[rows, at])

    def _require_close(self, got: Tensor, want: Tensor) -> None:
        if got.shape == want.shape:
            error, spread, size = _distances(got, want)
            if not (error > self._tolerance * spread + 1e-5 * size + 1e-9).any():
                return
        raise Obstacle("its results change when tokens stand elsewhere in a pass than in their row")


def _distances(got: Tensor, want: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each token, from `want` to `got`, to its own mean and to 0."""
    got, want = (x.double().nan_to_num(0, 0, 0) for x in (got, want))
    return (got - want).norm(dim=-1), (want - want.mean(-1, keepdim=True)).norm(dim=-1), want.norm(dim=-1)


class _AttentionInFloat64(TorchFunctionMode):
    """It changes nothing but the rounding of SDPA, and of the products in eager attention."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(x: Any) -> Any:
            return x.double() if isinstance(x, Tensor) and x.dtype == torch.float32 else x

        attends = func in (nn.functional.scaled_dot_product_attention, torch.matmul) and args and args[0].ndim == 4
        if not attends or args[0].dtype != torch.float32 or "out" in (kwargs or {}):
            return func(*args, **kwargs or {})
        return func(*map(widened, args), **{name: widened(x) for name, x in (kwargs or {}).items()}).float()
