"""Runs inside SGLang or vLLM, and refuses pages that a request does not own.

Importing it loads neither torch nor an engine: a plugin that is switched off costs nothing.
"""
