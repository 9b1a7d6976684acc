"""Slurm support. `identity.py` declares the system."""
