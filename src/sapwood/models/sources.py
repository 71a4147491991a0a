"""Reading a model, and what comes with it, from a folder or the hub."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import cached_file

from sapwood.models.adapters import import_peft

_ADAPTER_FILE = "adapter_config.json"


@dataclass(frozen=True)
class Source:
    name: str  # a folder or a hub name
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def file(self, name: str) -> str | None:
        """The path of one of the model's files, or None if it has no such file."""
        return cached_file(
            self.name,
            name,
            revision=self.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    def base(self) -> "Source":
        """The model that this adapter was trained on. What is no adapter is its own base."""
        if not self.file(_ADAPTER_FILE):
            return self
        config = import_peft().PeftConfig.from_pretrained(self.name, revision=self.revision)
        if not config.base_model_name_or_path:
            raise ValueError(
                f"The adapter in {self.name} does not name its base model. Load it with "
                "`peft.PeftModel.from_pretrained(base, folder)`, and pass that."
            )
        return Source(config.base_model_name_or_path, config.revision, self.trust_remote_code)


def find_source(model: Any, revision: str | None, trust_remote_code: bool) -> Source:
    path = Path(model).expanduser()
    if path.is_dir():
        if not any((path / name).exists() for name in ("config.json", _ADAPTER_FILE)):
            raise ValueError(f"The folder {path} holds no model: it has neither config.json nor {_ADAPTER_FILE}.")
        return Source(str(path), None, trust_remote_code)
    if not isinstance(model, str) or path.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ValueError(f"There is no folder {model}. Pass a model's folder, or a hub name such as 'Qwen/Qwen3-0.6B'.")
    return Source(model, revision, trust_remote_code)


def read_model(source: Source, dtype: torch.dtype) -> Any:
    """The model with its vision tower and its adapter, if it has them. Weights are never unpickled."""
    base = source.base()
    config = transformers.AutoConfig.from_pretrained(base.name, **base.options)
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    if not (sees or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")):
        raise ValueError(f"{base.name} is a {config.model_type} model, which is not a causal language model.")
    # Some versions of transformers would choose SDPA, and drop the soft cap without a word.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    try:
        model = kind.from_pretrained(
            base.name, dtype=dtype, use_safetensors=True, attn_implementation=attention, **base.options
        )
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(
            f"Cannot load the weights of {base.name}. Are they whole, and do they fit its config.json? {error}"
        ) from error
    if base is source:
        return model
    if not source.file("adapter_model.safetensors"):
        raise ValueError(f"The adapter in {source.name} has no adapter_model.safetensors, and pickles are not read.")
    return import_peft().PeftModel.from_pretrained(model, source.name, is_trainable=True, revision=source.revision)


def read_companions(source: Source) -> tuple[Any, Any]:
    """The tokenizer and the processor. Either may be None."""

    def holder(*names: str) -> Source | None:
        return next((one for one in dict.fromkeys((source, base)) if any(map(one.file, names))), None)

    base, tokenizer, processor = source.base(), None, None
    if found := holder("processor_config.json", "preprocessor_config.json"):
        try:
            processor = transformers.AutoProcessor.from_pretrained(found.name, **found.options)
        except ImportError as error:  # many need torchvision, which training on ready tensors does not
            logging.getLogger("sapwood").warning("`policy.processor` is None: %s", " ".join(str(error).split()))
    if tokenizer := getattr(processor, "tokenizer", None):
        return tokenizer, processor
    if found := holder("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(found.name, **found.options)
    return tokenizer, processor
