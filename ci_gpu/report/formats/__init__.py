"""How a report is drawn: a module for each output format."""
