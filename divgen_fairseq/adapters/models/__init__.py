"""The plugin's model architectures."""
