"""Source code for each target."""
