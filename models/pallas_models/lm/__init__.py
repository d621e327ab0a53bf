"""The language models, GPT-2 and the Llama family, with their weights, decoding and training."""
