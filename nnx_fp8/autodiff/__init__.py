"""Gradients of a whole model: `grad`, microbatches, casting each kernel once, and one pass."""
