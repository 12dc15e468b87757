"""How each technique is applied, and how it is verified."""
