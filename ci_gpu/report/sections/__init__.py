"""The report's text: the sentences and figures that all human-readable formats share.

There is one module per subject, and `amounts` formats single figures for all of them. The text is plain, with
names in double quotes, so that each format can style the names in its own way.
"""
