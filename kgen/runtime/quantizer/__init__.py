"""A quantizer for any format, which knows only its normal form and the recipe that leads there."""
