"""The `moe` suite: the grouped matmuls of mixture-of-experts layers."""
