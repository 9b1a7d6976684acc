"""What each device did."""
