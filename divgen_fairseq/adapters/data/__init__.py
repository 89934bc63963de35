"""Datasets and dictionaries in the forms that fairseq reads."""
