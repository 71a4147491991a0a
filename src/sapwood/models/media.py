"""Images and videos: checking a row's `media`, and getting its features to the prompt's own placeholders."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.kernels.upload import upload
from sapwood.models.families import SHARING, count_features
from sapwood.plan import Pass
from sapwood.rollouts import Rollouts
from sapwood.rollouts.digests import media_digest

# These have one value per token of the prompt, and say nothing about what an image shows.
PER_TOKEN = {"mm_token_type_ids", "token_type_ids", "input_ids", "attention_mask"}
# The rest of a forward call that a row may not set.
_NOT_MEDIA = {"position_ids", "inputs_embeds", "labels", "use_cache", "cache", "past_key_values", "cache_position"}
_NOT_MEDIA |= {"logits_to_keep", "mm_encoder_outputs", "cross_attention_mask", "kwargs"}
_MODALITIES = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}

_KINDS: WeakKeyDictionary[Rollouts, np.ndarray] = WeakKeyDictionary()


def media_kinds(batch: Rollouts) -> np.ndarray:
    """[R] equal numbers for rows with equal images, and 0 for rows with none."""
    if batch not in _KINDS:
        numbers: dict[str, int] = {}
        rows = map(_contents, batch.column("media", {}))
        kinds = [numbers.setdefault(media_digest(row), len(numbers) + 1) if row else 0 for row in rows]
        _KINDS[batch] = np.array(kinds, dtype=np.int64)
    return _KINDS[batch]


def _contents(media: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in media.items() if name not in PER_TOKEN}


def _parameters(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)


def _require_count(modality: str, needed: int, found: int) -> None:
    if found != needed:
        raise ValueError(
            f"its {modality}s need {needed} placeholder tokens, but `prompt` has {found}. Pass the prompt as the "
            "processor made it, uncut, with its own media"
        )


class MediaReader:
    """A model's way of taking media. One that reads only text has no `tokens`."""

    def __init__(self, model: Any) -> None:
        self._model, self._named = model, _parameters(model.forward)
        ids = {name: getattr(model.config, f"{name}_token_id", None) for name in _MODALITIES}
        reads_media = not self._named.isdisjoint(_MODALITIES.values())
        #: The placeholder of each modality.
        self.tokens: dict[str, int] = {name: token for name, token in ids.items() if reads_media and token is not None}
        #: Whether rows with media can go into a tree.
        self.shares = model.config.model_type in SHARING
        self._has_axes = self.shares and hasattr(model.base_model, "get_rope_index")
        self._ordinary = min(set(range(4)) - set(self.tokens.values()))

    def check(self, batch: Rollouts) -> None:
        if not self.tokens and not batch.has("media").any():
            return
        needs: dict[tuple[int, str], int] = {}
        rows = zip(batch.column("prompt"), batch.column("media", {}), media_kinds(batch), strict=True)
        for index, (prompt, media, kind) in enumerate(rows):
            if media and not self.tokens:
                raise ValueError(f"Row {index} has `media` ({', '.join(media)}), but this model reads only text.")
            with blaming(index):
                self._check_names(media)
                for name, token in self.tokens.items():
                    found = int((prompt == token).sum())
                    if (kind, name) not in needs:
                        count = count_features(self._model, name, media) if _MODALITIES[name] in media else 0
                        # Where only the tower can tell, it will check this row, and the others must agree with it.
                        needs[kind, name] = max(found, 1) if count is None else count
                    _require_count(name, needs[kind, name], found)
                self._check_per_token(prompt, media)

    def _check_names(self, media: Mapping[str, Tensor]) -> None:
        if unknown := [f"`{name}`" for name in media.keys() - (self._named - _NOT_MEDIA) - PER_TOKEN]:
            raise ValueError(f"{', '.join(sorted(unknown))} cannot be passed to {type(self._model).__name__}")
        if (contents := _contents(media)) and contents.keys().isdisjoint(_MODALITIES[name] for name in self.tokens):
            raise ValueError(f"`{next(iter(contents))}` comes without `pixel_values`")

    def _check_per_token(self, prompt: np.ndarray, media: Mapping[str, Tensor]) -> None:
        for name in sorted(PER_TOKEN.intersection(media)):
            required: dict[str, Any] = {"input_ids": prompt, "attention_mask": 1}
            required |= {"mm_token_type_ids": self._marks(prompt)} if self._has_axes else {}
            if media[name].shape not in ((1, len(prompt)), (len(prompt),)):
                raise ValueError(f"`{name}` has shape {list(media[name].shape)}, but `prompt` has {len(prompt)} tokens")
            if name in required and (media[name].cpu().numpy() != required[name]).any():
                raise ValueError(f"`{name}` does not describe this `prompt`, unpadded")

    def _marks(self, ids: np.ndarray) -> np.ndarray:
        """0 for text, 1 for an image's placeholders, 2 for a video's and 3 for audio's, as processors give them."""
        return np.select([ids == self.tokens.get(name, -1) for name in _MODALITIES], [1, 2, 3])

    def _send(self, x: np.ndarray | Tensor) -> Tensor:
        return upload(x, self._model.device)

    def row_inputs(self, ids: np.ndarray, prompt_length: int, media: Mapping[str, Tensor] | None) -> dict[str, Any]:
        """For the model's own way through [R, L] `ids`. With `media`, R is 1."""
        is_placeholder = np.isin(ids, list(self.tokens.values()))
        if media is None or not is_placeholder[:, :prompt_length].any():
            return {"input_ids": self._send(ids)}
        # The model would give features to a placeholder that was sampled, so only its embedding gets to see one.
        sampled = is_placeholder & (np.arange(ids.shape[1]) >= prompt_length)
        disguised = np.where(sampled, self._ordinary, ids)
        inputs: dict[str, Any] = {name: self._send(x) for name, x in _contents(media).items()}
        marks = {"mm_token_type_ids": torch.tensor(self._marks(ids[:, :prompt_length]))} | dict(media)
        for name in {"mm_token_type_ids", "token_type_ids"} & self._named & marks.keys():
            # PaliGemma's tokens of type 0 all see each other, which would show a response its own future.
            fill = int(self._model.config.model_type == "paligemma")
            padded = nn.functional.pad(marks[name].reshape(1, -1), (0, ids.shape[1] - prompt_length), value=fill)
            inputs[name] = self._send(padded)
        if sampled.any():
            inputs["sapwood_embedded"] = self._send(sampled), self._send(ids)
        return inputs | {"input_ids": self._send(disguised)}

    def tree_inputs(self, work: Pass, batch: Rollouts) -> dict[str, Any]:
        """For a pass of any tokens of any rows. The tower runs once for each distinct `media` that it reaches into."""
        ids, kinds = self._send(work.ids), media_kinds(batch)
        if not kinds[work.owner].any():
            return {"input_ids": ids[None], "position_ids": self._send(work.depth)[None]}
        prompts, media = batch.column("prompt"), batch.column("media")
        positions = np.tile(work.depth, (3 if self._has_axes else 1, 1))
        encoded: dict[tuple[int, str], Tensor] = {}
        tables: dict[tuple[int, bytes], np.ndarray] = {}
        places, features = [], []
        for row in np.unique(work.owner[kinds[work.owner] > 0]).tolist():
            own, prompt = np.flatnonzero(work.owner == row), prompts[row]
            depth = work.depth[own]
            with blaming(row):
                if (key := (kinds[row], prompt.tobytes())) not in tables:
                    tables[key] = self.positions(prompt, media[row])
                positions[:, own] = tables[key][:, depth.clip(max=len(prompt))] + (depth - len(prompt)).clip(min=0)
                for name, token in self.tokens.items():
                    slots = np.flatnonzero(prompt == token)
                    if (inside := np.isin(depth, slots)).any():
                        if (kinds[row], name) not in encoded:
                            encoded[kinds[row], name] = self._encode(name, media[row], len(slots))
                        places.append(own[inside])
                        features.append(encoded[kinds[row], name][:, self._send(slots.searchsorted(depth[inside]))])
        inputs = {"position_ids": self._send(positions[:, None] if self._has_axes else positions)}
        if not places:
            return inputs | {"input_ids": ids[None]}
        return inputs | self._merged(ids, np.concatenate(places), torch.cat(features, 1))

    def _merged(self, ids: Tensor, places: np.ndarray, features: Tensor) -> dict[str, Any]:
        at, features = self._send(np.sort(places)), features[:, self._send(places.argsort())]
        embeddings = self._model.get_input_embeddings()(ids)
        inputs: dict[str, Any] = {"inputs_embeds": embeddings.index_copy(0, at, features[0].to(embeddings.dtype))[None]}
        if len(features) > 1:
            is_visual = torch.zeros_like(ids, dtype=torch.bool).index_fill_(0, at, True)[None]
            inputs["sapwood_decoder"] = {"visual_pos_masks": is_visual, "deepstack_visual_embeds": list(features[1:])}
        return inputs

    def _encode(self, modality: str, media: Mapping[str, Tensor], placeholders: int) -> Tensor:
        """[1 + K, placeholders, D]: what replaces their embeddings, and what is added to them after K early layers."""

        def joined(parts: Any) -> Tensor:
            return torch.cat([part.flatten(0, -2) for part in ([parts] if isinstance(parts, Tensor) else parts)])

        encode = getattr(self._model.base_model, f"get_{modality}_features")
        output = encode(**{name: self._send(media[name]) for name in _parameters(encode) & media.keys()})
        features = torch.stack([joined(x) for x in (output.pooler_output, *getattr(output, "deepstack_features", ()))])
        _require_count(modality, features.shape[1], placeholders)
        return features

    def positions(self, prompt: np.ndarray, media: Mapping[str, Tensor] | None) -> np.ndarray:
        """[axes, L + 1] of the prompt's tokens and of the one after it. Later ones count on from there."""
        ids = np.append(prompt, self._ordinary)[None]
        if not self._has_axes or not _contents(media or {}):
            return np.arange(ids.shape[1])[None]
        locate = self._model.base_model.get_rope_index
        given = _contents(media or {}) | {"input_ids": torch.tensor(ids)}
        given["mm_token_type_ids"] = torch.tensor(self._marks(ids))
        return locate(**{name: given[name].cpu().clone() for name in _parameters(locate) & given.keys()})[0][
            :, 0
        ].numpy()

    @contextmanager
    def feeding(self, inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The arguments of one forward call. What the model has no argument for goes straight to the part it is for."""
        inputs = dict(inputs)
        with ExitStack() as stack:
            if extra := inputs.pop("sapwood_decoder", None):
                register = self._model.get_decoder().register_forward_pre_hook
                stack.enter_context(register(lambda _, args, given: (args, given | extra), with_kwargs=True))
            if embedded := inputs.pop("sapwood_embedded", None):
                sampled, ids = embedded
                register = self._model.get_input_embeddings().register_forward_pre_hook
                stack.enter_context(
                    register(lambda _, args: ids.where(sampled, args[0]) if args[0].shape == ids.shape else None)
                )
            yield inputs


@contextmanager
def blaming(row: int) -> Iterator[None]:
    """Names the row in whatever the model's own code raises about its media."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError, IndexError, TypeError, StopIteration) as error:
        raise ValueError(f"Row {row}: `media` does not fit: {str(error).rstrip('.')}.") from error
