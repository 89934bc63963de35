"""Corpus readers, and the layout of a prepared dataset."""
