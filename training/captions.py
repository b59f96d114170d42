"""Captions for scenes, their tokenizer, and what the text encoder should make of each word."""

import random

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from lightx2v_xpu.assets import COLOURS, DIRECTIONS, LINKS, PLACES, SHAPES, WORDS
from training.scenes import Scenes

MAX_TOKENS = 24
ROLES = ("first", "second")
FEATURES = (*COLOURS, *SHAPES, *DIRECTIONS, *PLACES, *ROLES, "filler")


def new_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {word: i for i, word in enumerate(("<pad>", "</s>", "<unk>", *WORDS))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizers.Replace(Regex(r"[\W_]+"), " ")])
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def describe(scenes: Scenes) -> tuple[list[str], Tensor]:
    """A caption for each scene, and [B, MAX_TOKENS, FEATURES]: all that it says of each word's subject."""
    captions, meanings = [], torch.zeros(len(scenes.number), MAX_TOKENS, len(FEATURES)).numpy()
    for b, scene in enumerate(zip(*(field.tolist() for field in scenes), strict=True)):
        words = [(word, facts) for phrase, facts in _phrases(*scene) for word in phrase]
        for position, (word, facts) in enumerate([*words, ("</s>", [])]):
            meanings[b, position, [FEATURES.index(fact) for fact in (facts if word in facts else ["filler"])]] = 1
        captions.append(" ".join(word for word, _ in words))
    return captions, torch.from_numpy(meanings)


def _phrases(
    count: int, place: int, colours: list[int], shapes: list[int], directions: list[int]
) -> list[tuple[list[str], list[str]]]:
    """Words and the facts that they state. Wording varies and details drop out, as in typed prompts."""

    def phrase(text: str, *facts: str) -> tuple[list[str], list[str]]:
        return text.split(), [*(word for word in text.split() if word not in LINKS), *facts]

    def usually(text: str) -> str:
        return text if random.random() < 0.93 else ""

    def one_of(*texts: str) -> str:
        return random.choice((*texts, ""))

    phrases = []
    for i in range(count):
        motion = f"{one_of('moving', 'moving', 'moves')} {one_of('to the', '', '')} {DIRECTIONS[directions[i]]}"
        subject = f"{one_of('a', 'a', 'an', 'the')} {usually(COLOURS[colours[i]])} {SHAPES[shapes[i]]}"
        phrases.append(phrase(f"{one_of('and', 'and') * i} {subject} {usually(motion)}", ROLES[i]))
    setting = phrase(usually(f"{one_of('over', 'over', 'above')} {one_of('the', 'the')} {PLACES[place]}"))
    return [*phrases, setting] if random.random() < 0.8 else [setting, *phrases]
