"""The names of the environment variables by which ci-gpu sets the plugin up."""

INBOX_VARIABLE = "CI_GPU_INBOX"
TORCH_PEAK_VARIABLE = "CI_GPU_TORCH_PEAK"
