"""Rules on the next token: penalties change scores, bans forbid tokens, and filters cut the tail.

To add a rule, write its class in the module of its kind, and yield it from the function at the end
of that module.
"""
