"""The parts of packing that run in ci-gpu's own processes, and are not copied into the job."""
