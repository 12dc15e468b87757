"""The CUDA back end: Triton kernels. Every module here imports Triton."""
