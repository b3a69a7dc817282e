"""Runs plans on a GPU, through the driver."""
