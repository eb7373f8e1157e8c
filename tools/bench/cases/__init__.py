"""The benchmark cases, one module for each part of the product."""
