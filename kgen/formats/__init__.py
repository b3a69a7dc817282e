"""What a format means, and its normal form."""
