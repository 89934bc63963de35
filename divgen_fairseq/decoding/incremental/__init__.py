"""Incremental decoders: a model with its cache for one batch."""
