"""Hugging Face's models: their configs, tensors and files, read and written without PyTorch."""
