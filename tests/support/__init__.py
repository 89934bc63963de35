"""What the tests share: a runner of the real commands, and a toy corpus."""
