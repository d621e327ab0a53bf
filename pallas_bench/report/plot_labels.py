"""Short names for the cases that share a plot."""

import re
from collections.abc import Sequence

# A pair of types such as bf16_i8 is one word, and so is a remark in brackets.
_WORD = re.compile(r"(?:bf|f|i)\d+(?:_(?:bf|f|i)\d+)*(?![^\s_,])|\([^()]*\)|[^\s_,]+")
_SIZE = re.compile(r"\d+(x\d+)*$|\w+=")
_CUBE = re.compile(r"(?<![\dx])(\d+)x\1x\1(?![\dx])")


def family(label: str) -> str:
    """Returns the words before a case's first size: "softmax bf16" for softmax_bf16_8x1024."""
    words = _WORD.findall(label)
    first = next((index for index, word in enumerate(words) if _SIZE.match(word)), len(words))
    return " ".join(words[:first])


def shorten(labels: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the words that all the labels share, and each label without them."""
    split = [_WORD.findall(_CUBE.sub(r"\1³", label)) for label in labels]
    shared = [word for word in split[0] if all(words.count(word) == 1 for words in split)]
    short = [" ".join(word for word in words if word not in shared) for words in split]
    if not all(short):
        shared, short = [], [" ".join(words) for words in split]
    if not all(short) or len(set(short)) < len(set(labels)):
        return "", list(labels)
    return " ".join(shared), short


def distinct(labels: Sequence[str]) -> list[str]:
    """Numbers the labels that would otherwise read the same."""
    return [
        f"{label} #{labels[: index + 1].count(label)}" if labels.count(label) > 1 else label
        for index, label in enumerate(labels)
    ]
