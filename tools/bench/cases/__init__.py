"""The benchmark cases, in one module for each part of the product.

A case takes a `Bench`, and returns a list of results in the form that `summarise` gives. A result
may also have `figures`, which are single numbers that have no peer.
"""
