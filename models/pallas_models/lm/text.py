"""Text to tokens and back."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from pallas_models.io import checkpoints
from pallas_models.io.errors import InputError
from pallas_models.lm.layers import Sizes
from pallas_models.lm.weights import Weights


@dataclasses.dataclass(frozen=True)
class Codec:
    """Converts between text and tokens.

    Random weights have no tokenizer. A text's bytes are then its tokens, and tokens are written as
    their numbers.
    """

    config: Sizes
    tokenizer: Any = None

    def encode(self, text: str) -> list[int]:
        tokens = list(self.tokenizer.encode(text).ids if self.tokenizer else text.encode())
        if tokens and max(tokens) >= self.config.vocabulary:
            raise InputError(
                f"the tokenizer gives token {max(tokens)}, but the model has only "
                f"{self.config.vocabulary:,}"
            )
        if tokens:
            return tokens
        if self.config.first_token is None:
            raise InputError("the prompt is empty, and the model's config has no bos_token_id")
        return [self.config.first_token]

    def decode(self, tokens: Sequence[int]) -> str:
        if not self.tokenizer:
            return "".join(f"<{token}>" for token in tokens)
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False)


def codec(weights: Weights) -> Codec:
    if weights.folder is None:
        return Codec(weights.config)
    path = weights.folder / "tokenizer.json"
    # A stored truncation would silently cut a long prompt.
    document = checkpoints.read_json(path) | {"truncation": None, "padding": None}
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(document))
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
            tokenizer = tokenizer.compile()
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path} is no tokenizer: {error}") from None
    return Codec(weights.config, tokenizer)
