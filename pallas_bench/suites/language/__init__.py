"""The `gpt2` and `llama` suites, which share their decoding and prefill cases."""
