"""Logits processors: the decoding rules. Every module of this package is imported by `registry`."""
