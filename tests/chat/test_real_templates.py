"""The tokenizers and processors of real models. Without the hub or its cache, these are skipped."""

import pytest
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from sapwood.chat.encoding import Encoder
from sapwood.chat.tools import check_tool_use
from sapwood.data.examples import Example
from tests.support.chat import ASK, TIDE, said


def loaded(kind, name):
    try:
        return kind.from_pretrained(f"HuggingFaceTB/{name}")
    except (OSError, ImportError) as error:
        pytest.skip(f"{name} does not load: {error}")


def test_smollm2_trains_its_own_tokens_and_is_refused_tools():
    tokenizer = loaded(AutoTokenizer, "SmolLM2-135M-Instruct")
    encoder, example = Encoder(tokenizer), Example({})
    given, target = encoder.reply([ASK], "At noon.", example)
    whole = tokenizer.apply_chat_template([ASK, said("At noon.")])["input_ids"]
    assert encoder.prompt([ASK], example).ids + encoder.tokens_after(given, target) == whole[:-1]
    with pytest.raises(ValueError, match="never shows the tools"):
        check_tool_use(encoder.with_tools([TIDE]))


def test_smolvlm_gets_its_processors_own_tokens():
    processor, image = loaded(AutoProcessor, "SmolVLM-256M-Instruct"), Image.new("RGB", (8, 8), "red")
    processor.image_processor.size = {"longest_edge": 512}
    encoder, example = Encoder(processor.tokenizer, processor=processor), Example({"image": image})
    parts = [{"type": "text", "text": "In "}, {"type": "image", "image": image}, {"type": "text", "text": " what?"}]
    messages = [ASK | {"content": parts}, said([{"type": "text", "text": "Red."}])]
    (whole,) = processor.apply_chat_template(messages, tokenize=True, return_dict=True)["input_ids"]
    conversation = encoder.conversation("In <image> what?", example)
    given, target = encoder.reply(conversation, "Red.", example)
    assert encoder.prompt(conversation, example).ids + encoder.tokens_after(given, target) == list(whole[:-1])
