"""What the fused modules keep in transformers' caches."""
