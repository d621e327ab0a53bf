"""Small seeded model folders, laid out as Hugging Face's are."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 260,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "rope_scaling": LLAMA3_SCALING,
    "tie_word_embeddings": False,
    "bos_token_id": 257,
}

# Each is a change to `LLAMA`, in transformers 4's spelling. Together they have every option.
PLAIN = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "rope_scaling": None}
SLIDING_FIRST = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "qwen2": PLAIN
    | {"model_type": "qwen2", "head_dim": 16, "rope_scaling": YARN}
    | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": PLAIN
    | {"model_type": "qwen3", "tie_word_embeddings": True}
    | {"use_sliding_window": False, "sliding_window": 7, "max_window_layers": 0},
    "qwen3_with_biases": PLAIN
    | SLIDING_FIRST
    | {"model_type": "qwen3", "attention_bias": True, "use_sliding_window": True}
    | {"rope_scaling": YARN | {"beta_fast": 4.0, "attention_factor": 1.25, "truncate": False}},
    "mistral": PLAIN | {"model_type": "mistral", "sliding_window": 7},
    "ministral": PLAIN
    | SLIDING_FIRST
    | {"model_type": "mistral", "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "llama_with_biases": PLAIN
    | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
}
TOKENS = np.arange(40, dtype=np.int32)[None] * 7 % 260


def llama_tensors(**changes):
    config = LLAMA | changes
    width, hidden, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    matrices = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)} | matrices
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (260, width), "model.norm": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (260, width)
    biased = list(matrices)[:3] if config["model_type"] == "qwen2" else []
    biased += list(matrices)[:4] if config.get("attention_bias") else []
    biased += list(matrices)[4:] if config.get("mlp_bias") else []

    def draw(name, shape):
        # The legacy generator's stream is frozen, and stored logits depend on it.
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        return np.float32(0.2 * values + (len(shape) == 1))

    tensors = {f"{name}.weight": draw(name, shape) for name, shape in shapes.items()}
    for name in (f"model.layers.{i}.{name}" for i in range(2) for name in biased):
        tensors[f"{name}.bias"] = draw(f"{name}.bias", shapes[name][:1]) - 1
    return tensors


def write_variant(folder, name):
    return write_llama(folder, llama_tensors(**VARIANTS[name]), **VARIANTS[name])


def write_llama(folder, tensors=None, **changes):
    """In two shards, with a tokenizer whose tokens are bytes."""
    folder.mkdir(exist_ok=True)
    tensors = tensors or llama_tensors()
    files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(LLAMA | changes, indent=1))
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    model = {"type": "BPE", "vocab": {c: i for i, c in enumerate(alphabet)}, "merges": []}
    tokenizer = {"version": "1.0", "pre_tokenizer": level, "decoder": level, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))
    return folder
