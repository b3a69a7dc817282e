"""Attention: its tiles, its candidates with their cost, and its launches."""
