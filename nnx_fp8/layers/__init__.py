"""The FP8 layers. Their public names are exported by `nnx_fp8` itself."""
