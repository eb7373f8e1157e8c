"""The other programs and methods that DSec is timed against."""
