"""The context model and the range coder of format 1, in integer arithmetic only.

Stored files depend on every constant and every rounding in this package. A better model is a new format.
"""
