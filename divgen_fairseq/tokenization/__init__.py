"""Subword models, subword markers and fairseq dictionaries."""
