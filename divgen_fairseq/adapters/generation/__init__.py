"""Connects the search and its logits processors to fairseq's generator interface."""
