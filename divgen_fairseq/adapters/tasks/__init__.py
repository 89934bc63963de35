"""fairseq tasks that decode with the plugin's search and logits processors."""
