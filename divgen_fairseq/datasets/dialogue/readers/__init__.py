"""Readers of dialogue corpora, one for each file format."""
