"""The CPU back end: C kernels, loaded through ctypes."""
