"""Builds the images that a new node needs: the starter image, and what VMs boot."""
