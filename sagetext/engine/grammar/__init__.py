"""Constrained decoding. Importing this package does not import llguidance."""

from sagetext.engine.grammar.constraint import Constraint, lark_json, lark_text

__all__ = ["Constraint", "lark_json", "lark_text"]
