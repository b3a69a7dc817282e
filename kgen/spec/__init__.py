"""YAML to checked records: dtypes, grids, expressions, formats and ops."""
