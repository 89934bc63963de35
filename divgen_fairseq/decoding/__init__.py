"""Search and the rules that adjust its scores, in torch alone."""
