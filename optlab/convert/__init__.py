"""Turning another tool's config into a suite, and listing what does not carry over."""

from optlab.convert.conversion import KINDS, Conversion, convert_file

__all__ = ["KINDS", "Conversion", "convert_file"]
