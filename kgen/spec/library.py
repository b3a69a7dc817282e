"""The ops that kgen knows, by name or by path."""

from kgen.spec.search import find_spec, list_specs

__all__ = ["find_spec", "list_specs"]
