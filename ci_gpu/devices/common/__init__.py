"""What the vendors' sources share: running tools, calling libraries, and reading their output.

A source starts from one of three base classes: `polled_source.PolledSource` for a tool,
`library_source.LibrarySource` for a Python binding, or `native.NativeSource` for a C library.
"""
