"""A CPU stand-in for Transformer Engine 2.21. It enforces the library's signatures and rules."""
