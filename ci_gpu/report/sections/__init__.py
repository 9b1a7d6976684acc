"""What a report says, as sentences and figures that all formats share."""
