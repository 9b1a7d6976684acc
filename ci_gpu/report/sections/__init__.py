"""What a report says, as the sentences and figures that the formats for people share.

There is a module for each subject, and `amounts` words single figures for them all. The text is plain, with
names in double quotes, so that each format can set those apart in its own way.
"""
