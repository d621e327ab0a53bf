"""The language models, GPT-2 and Llama, with their weights, decoding and training."""
