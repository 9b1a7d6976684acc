#!/bin/sh
# Runs Bazel's tests, and records each as one test of ci-gpu.
#
# - Install ci-gpu outside /tmp, which Bazel's sandbox hides.
# - For other devices than NVIDIA's, pass on their mask in place of CUDA_VISIBLE_DEVICES.
# - With conda-forge's package, call bazel-real, since its bazel script splits arguments at spaces.
# - A result from Bazel's cache is not recorded. CI_GPU_INBOX is part of that cache's key, so a job with
#   another recording runs all tests again.
# - ci-gpu cannot watch Bazel's tests for the finding outside_mask.

# shellcheck disable=SC2016 # The inner shell expands these, once ci-gpu has set CI_GPU_INBOX.
ci-gpu run --tests -- sh -c 'bazel test //... --run_under="$(command -v ci-gpu) test --" \
  --test_env=CUDA_VISIBLE_DEVICES --test_env=CI_GPU_INBOX \
  ${CI_GPU_INBOX:+--sandbox_add_mount_pair="$CI_GPU_INBOX" --sandbox_writable_path="$CI_GPU_INBOX"}'
