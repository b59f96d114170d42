"""The SentencePiece vocabulary inside a text encoder's file, as a tokenizer of transformers'."""

from typing import Any

from torch import Tensor

UNKNOWN, BYTE = 2, 6
"""Types of piece, as SentencePiece and GGUF both number them."""
PAD, END = 0, 1
"""In every T5 vocabulary."""


def from_sentencepiece(serialised: Tensor) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(serialised.numpy().tobytes())
    pieces = [(each.piece, each.score, each.type) for each in model.pieces]
    return _unigram(pieces, model.normalizer_spec.precompiled_charsmap)


def from_gguf(fields: dict[str, Any]) -> Any:
    columns = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "scores", "token_type"))
    rules = fields.get("tokenizer.ggml.precompiled_charsmap")
    return _unigram(list(zip(*columns, strict=True)), bytes(rules.contents()) if rules else b"")


def _unigram(pieces: list[tuple[str, float, int]], rules: bytes) -> Any:
    """`T5Tokenizer` will not do: it takes piece 2 for the unknown one, and lacks umt5's fall back on bytes."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    texts, scores, types = zip(*pieces, strict=True)
    unknown, end = types.index(UNKNOWN), texts[END]
    core = Tokenizer(models.Unigram(list(zip(texts, scores, strict=True)), unknown, byte_fallback=BYTE in types))
    if rules:
        core.normalizer = normalizers.Precompiled(rules)
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    core.post_processor = processors.TemplateProcessing(single=["$A", end], special_tokens=[(end, END)])
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token=texts[PAD], eos_token=end, unk_token=texts[unknown])
