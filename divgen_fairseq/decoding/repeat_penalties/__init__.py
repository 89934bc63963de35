"""The penalties of `--repeat-control`, one for each kind of output."""
