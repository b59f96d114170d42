"""Encoding prompts: each only once, and with a note of where one that is too long is cut."""

import json
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu import families
from lightx2v_xpu.generation.patching import overridden, replaced

KEPT_BYTES = 2**30
"""Of the host's memory. A prompt takes 4 MB for Wan, and 385 MB for LTX-2."""
QUOTED_TOKENS = 8


class Embedding(NamedTuple):
    """What an encoding method returned, with each tensor on the host beside the device that it came from."""

    parts: Sequence[tuple[Any, torch.device | None]]
    is_tuple: bool
    notes: list[str]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part, device in self.parts if device)

    def restored(self) -> Any:
        parts = tuple(part.to(device, copy=True) if device else part for part, device in self.parts)
        return parts if self.is_tuple else parts[0]


_kept: weakref.WeakKeyDictionary[Any, dict[str, Embedding]] = weakref.WeakKeyDictionary()
"""By text encoder, the least recently used first."""


def forget_prompts(pipe: Any) -> None:
    """Have the next video encode its prompts afresh, as a fair timing needs."""
    for encoder in families.encoders(pipe).values():
        _kept.pop(encoder, None)


@contextmanager
def encoding_once(pipe: Any, note: Callable[[str], object]) -> Iterator[None]:
    """While this is open, `pipe` reuses the embeddings of recent prompts. `note` hears of each prompt that is cut."""
    encoders = [part for name, part in families.encoders(pipe).items() if "text" in name]
    kept = _kept.setdefault(encoders[0], {}) if encoders else {}
    state = [
        (id(each), sum(weight._version for weight in each.parameters() if not weight.is_inference()), each.dtype)
        for each in encoders
    ]
    heard: list[str] = []

    def hear(text: str) -> None:
        heard.append(text)
        note(text)

    def encode(name: str, plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            key = json.dumps([type(pipe).__name__, name, state, arguments, options], default=_name)
        except TypeError:  # It reads an image as well.
            return plain(*arguments, **options)
        if found := kept.pop(key, None):
            kept[key] = found
            for text in found.notes:
                note(text)
            return found.restored()
        heard.clear()
        result = plain(*arguments, **options)
        parts = [
            (part.to("cpu", copy=True), part.device) if isinstance(part, Tensor) else (part, None)
            for part in (result if isinstance(result, tuple) else [result])
        ]
        kept[key] = Embedding(parts, isinstance(result, tuple), list(heard))
        while sum(each.nbytes for each in kept.values()) > KEPT_BYTES:
            del kept[next(iter(kept))]
        return result

    with ExitStack() as stack:
        for name in _encoding_methods(pipe):
            stack.enter_context(replaced(pipe, name, partial(encode, name, getattr(pipe, name))))
        named = (part for name, part in pipe.components.items() if re.fullmatch(r"(text_)?tokenizer(_\d)?", name))
        for tokenizer in {getattr(each, "tokenizer", each) for each in named if each is not None}:
            stack.enter_context(overridden(tokenizer, "__call__", partial(_tokenize, hear)))
        yield


def _name(value: Any) -> str:
    if not isinstance(value, torch.device | torch.dtype):
        raise TypeError
    return str(value)


def _encoding_methods(pipe: Any) -> list[str]:
    """Those that take one text each if there are any, so that a batch's prompts share their negative one."""
    if not hasattr(pipe, "encode_prompt"):
        return []
    single = [name for name in dir(type(pipe)) if re.fullmatch(r"_get_\w+_prompt_embeds", name)]
    return single if single and "negative_prompt" in signature(pipe.encode_prompt).parameters else ["encode_prompt"]


def _tokenize(note: Callable[[str], object], plain: Any, text: Any = None, *arguments: Any, **options: Any) -> Any:
    tokenizer = plain.__self__
    if options.get("truncation"):
        limit = options.get("max_length") or tokenizer.model_max_length
        room = limit - (tokenizer.num_special_tokens_to_add() if options.get("add_special_tokens", True) else 0)
        for each in [text] if isinstance(text, str) else text or ():
            tokens = plain(each, add_special_tokens=False, verbose=False).input_ids
            if len(tokens) > room:
                before, after = (tokenizer.decode(part) for part in (tokens[:room][-QUOTED_TOKENS:], tokens[room:]))
                note(
                    f"The prompt is too long for a text encoder that reads {limit} tokens. It is cut after "
                    f'"...{before.strip()}", and the {len(tokens) - room} from "{after.strip()[:40]}..." are dropped.'
                )
    return plain(text, *arguments, **options)
