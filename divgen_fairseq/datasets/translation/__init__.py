"""Readers of parallel corpora."""
