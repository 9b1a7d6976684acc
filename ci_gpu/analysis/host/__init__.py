"""What the job used of its host."""
