"""Reading suite files and overrides, with errors that name the line. No torch."""
