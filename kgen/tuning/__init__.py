"""Search and measurement."""
