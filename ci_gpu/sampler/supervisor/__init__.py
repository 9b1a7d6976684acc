"""What runs in the sidecar, to start the probes, watch them and record what they send."""
