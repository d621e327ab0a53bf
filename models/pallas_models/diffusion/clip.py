"""CLIP's text encoder and tokenizer, as Stable Diffusion 1.x uses them."""

import dataclasses
import json
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import tokenizers
from flax import nnx

from pallas_models.diffusion.layers import LayerNorm, Linear, attend, block, parameter
from pallas_models.io import files
from pallas_models.io.checkpoints import read_json
from pallas_models.io.errors import InputError
from pallas_models.ops import Ops

START, END = "<|startoftext|>", "<|endoftext|>"
PIECES = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int = 77

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads must divide hidden_size")


class Layer(nnx.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.layer_norm1, self.layer_norm2 = LayerNorm(width), LayerNorm(width)
        self.self_attn = nnx.Dict(
            {f"{name}_proj": Linear(width, width) for name in ("q", "k", "v", "out")}
        )
        self.mlp = nnx.Dict(fc1=Linear(width, inner), fc2=Linear(inner, width))
        self.heads = config.num_attention_heads

    @block
    def __call__(self, x: jax.Array, ops: Ops) -> jax.Array:
        normed = self.layer_norm1(x, ops)
        q, k, v = (self.self_attn[f"{name}_proj"](normed, ops) for name in "qkv")
        x += self.self_attn["out_proj"](attend(q, k, v, self.heads, ops, is_causal=True), ops)
        hidden = self.mlp["fc1"](self.layer_norm2(x, ops), ops)
        return x + self.mlp["fc2"](hidden * jax.nn.sigmoid(1.702 * hidden), ops)  # "quick_gelu"


class TextEncoder(nnx.Module):
    def __init__(self, config: Config) -> None:
        width = config.hidden_size
        self.embeddings = nnx.Dict(
            token_embedding=nnx.Dict(weight=parameter(config.vocab_size, width)),
            position_embedding=nnx.Dict(weight=parameter(config.max_position_embeddings, width)),
        )
        self.encoder = nnx.Dict(
            layers=nnx.List([Layer(config) for _ in range(config.num_hidden_layers)])
        )
        self.final_layer_norm = LayerNorm(width)

    def __call__(self, ids: jax.Array, ops: Ops) -> jax.Array:
        """Returns a vector for each token."""
        x = self.embeddings["token_embedding"]["weight"][ids]
        x += self.embeddings["position_embedding"]["weight"][...]
        for layer in self.encoder["layers"]:
            x = layer(x, ops)
        return self.final_layer_norm(x, ops)


def tokenizer(folder: pathlib.Path, config: Config) -> Callable[[str], list[int]]:
    """Returns a function from text to ids, with start and end marks, padded to full length."""
    vocabulary, merges = _read_vocabulary(folder)
    if not isinstance(vocabulary, dict) or not {START, END} <= vocabulary.keys():
        raise InputError(f"the vocabulary in {folder} lacks {START} or {END}, so it is not CLIP's")
    if not all(type(i) is int and 0 <= i < config.vocab_size for i in vocabulary.values()):
        raise InputError(f"{folder} has ids that are not among the encoder's {config.vocab_size}")
    try:
        # The stored form is the one interface that tokenizers 0.x and 1.x share.
        built: Any = tokenizers.Tokenizer.from_str(json.dumps(_description(vocabulary, merges)))
        encoder = built.compile() if hasattr(built, "compile") else built
    except Exception as error:  # It raises no narrower type.
        raise InputError(f"the merges in {folder} do not fit its vocabulary: {error}") from None

    added = _added_tokens(folder)
    # Every token that is longer than one letter comes from a merge.
    words = vocabulary.keys() - {START, END, *added}
    if len(merges) < sum(len(word.removesuffix("</w>")) > 1 for word in words):
        raise InputError(f"the merges in {folder} are truncated: they do not make every token")

    def encode(text: str) -> list[int]:
        if used := [token for token in added if token.lower() in text.lower()]:
            raise InputError(
                f"the prompt has {used[0]}, which was added to the tokenizer in {folder}; "
                "added tokens are not implemented"
            )
        ids, room = list(encoder.encode(text).ids), config.max_position_embeddings - 2
        if len(ids) > room:
            raise InputError(f"the prompt has {len(ids)} tokens; the text encoder takes {room}")
        return [vocabulary[START], *ids, *[vocabulary[END]] * (room + 1 - len(ids))]

    return encode


def _added_tokens(folder: pathlib.Path) -> list[str]:
    """Returns the words added to the vocabulary, such as those of textual inversion.

    Our tokenizer would split such a word into letters, and it would lose its meaning.
    """

    def stored(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    entries: list[Any] = []
    for listed in (
        stored("tokenizer.json").get("added_tokens"),
        stored("tokenizer_config.json").get("added_tokens_decoder"),
    ):
        if isinstance(listed, dict | list):
            entries += listed.values() if isinstance(listed, dict) else listed
    tokens = [entry.get("content") for entry in entries if isinstance(entry, dict)]
    tokens += stored("added_tokens.json")
    return [token for token in tokens if isinstance(token, str) and token not in ("", START, END)]


def _read_vocabulary(folder: pathlib.Path) -> tuple[Any, Any]:
    if (folder / "tokenizer.json").exists():  # All that transformers 5 saves.
        model = read_json(folder / "tokenizer.json").get("model")
        return (model.get("vocab"), model.get("merges")) if isinstance(model, dict) else (None, [])
    vocabulary = read_json(folder / "vocab.json")
    lines = files.read_text(folder / "merges.txt").splitlines()
    merges = [" ".join(line.split()) for line in lines if not line.startswith("#version")]
    return vocabulary, [merge for merge in merges if merge]


def _description(vocabulary: dict[str, int], merges: Any) -> dict[str, Any]:
    """Returns CLIP's tokenizer in the JSON form of the `tokenizers` library."""
    exact = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    plain = dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False)
    words = {"type": "Split", "pattern": {"Regex": PIECES}, "behavior": "Removed", "invert": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[mark], "content": mark, "special": True, **exact}
            for mark in (START, END)
        ],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [words, {"type": "ByteLevel", **plain}],
        },
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": merges,
            "end_of_word_suffix": "</w>",
        },
    }
