"""Renders the chat rows of `shardrun train`. Nothing here may import PyTorch or transformers."""
