"""The chat templates that TRL bundles, each on a tokenizer with a token for each byte and for each control tag."""

import json
import re
from importlib import resources

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = resources.files("trl") / "chat_templates"
FILES = sorted(file.name.removesuffix(".jinja") for file in FOLDER.iterdir() if file.name.endswith(".jinja"))
BUNDLED = [name for name in FILES if not name.endswith("_training")]
NEED_PARTS = ["idefics2", "idefics3", "llava_next", "smolvlm"]
"""These belong to image processors, and show no content that is a plain string."""
_PARAMETERS = {"type": "object", "properties": {"to": {"type": "string"}, "seats": {"type": "integer"}}}
TOOLS = (json.dumps({"name": "find", "description": "Finds flights", "parameters": _PARAMETERS}, sort_keys=True),)
_CONTROL = re.compile(
    r"""<\|[\w"]+\|>|<｜[^<>]+｜>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|SYSTEM_PROMPT|TOOL_[A-Z]+)\]"""
    r"|</assistant>|</s>"
)


def tokenizer_of(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted(set(_CONTROL.findall(template))))
    end = "<|im_end|>" if name.startswith("smollm") else "<｜end▁of▁sentence｜>" if "deepseek" in name else "</s>"
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=end, chat_template=template)
