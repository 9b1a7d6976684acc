"""Finds and reads each vendor's accelerators.

Start with `vendors.py`, which lists the vendors, and `source.py`, which defines the interface that each
vendor implements. Each vendor has one module or package, and `common/` holds the shared code. Vendor code may
hang or crash, so it runs only in a probe process.
"""
