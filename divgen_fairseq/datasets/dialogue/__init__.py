"""Preparation and storage of dialogue datasets."""
