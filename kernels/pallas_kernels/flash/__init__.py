"""Flash attention: forward, split-KV decoding and backward."""
