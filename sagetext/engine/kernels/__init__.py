"""The engine's CPU kernels. They are written in Python, and LLVM compiles them for the processor.

`language` explains how to read them. They do not check bounds, so their callers must.
"""
