"""The names of the environment variables through which ci-gpu configures the plugin."""

INBOX_VARIABLE = "CI_GPU_INBOX"
TORCH_PEAK_VARIABLE = "CI_GPU_TORCH_PEAK"
