"""The plugin's methods in other frameworks. Nothing here imports fairseq."""
