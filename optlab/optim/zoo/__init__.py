"""Optimizers of the `zoo` extra, as `create` builds them. Each module imports its library.

The arithmetic is the library's. These classes add exact resumption, a random stream of their own,
and one lr and weight decay that reach every tensor.
"""
