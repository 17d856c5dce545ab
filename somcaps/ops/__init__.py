"""The operations behind the layers: a reference for each, its faster forms, and the dispatcher.

This package is internal. Layers reach it through `somcaps.Votes`, and users through `somcaps.explain`.
"""
