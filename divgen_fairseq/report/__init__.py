"""Presentation of scores and comparisons: tables, JSON, CSV, plots and the HTML report."""
