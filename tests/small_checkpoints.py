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


def llama_tensors():
    layer = {
        "input_layernorm": (48,),
        "post_attention_layernorm": (48,),
        "self_attn.q_proj": (64, 48),
        "self_attn.k_proj": (32, 48),
        "self_attn.v_proj": (32, 48),
        "self_attn.o_proj": (48, 64),
        "mlp.gate_proj": (80, 48),
        "mlp.up_proj": (80, 48),
        "mlp.down_proj": (48, 80),
    }
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (260, 48), "model.norm": (48,), "lm_head": (260, 48)}

    def draw(name, shape):
        # The legacy generator's stream is frozen, and stored logits depend on it.
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        return np.float32(0.2 * values + (len(shape) == 1))

    return {f"{name}.weight": draw(name, shape) for name, shape in shapes.items()}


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
