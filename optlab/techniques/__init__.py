"""The import path of `Treatment` for plug-ins."""
