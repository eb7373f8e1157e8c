"""Turns samples into figures, stores them, compares runs, and draws them."""
