"""Custom autograd functions and calls of private torch operators."""
