"""Turns tar archives into the chunks of EROFS layers."""
