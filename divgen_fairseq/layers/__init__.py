"""Transformer and LSTM layers, implemented in torch without fairseq."""
