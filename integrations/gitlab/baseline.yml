# A job that keeps its baseline in GitLab's cache. Several runners need a distributed cache.
tests:
  variables:
    CI_GPU_DIR: $CI_PROJECT_DIR.tmp/ci-gpu
    CI_GPU_BASELINE: $CI_PROJECT_DIR/.gpu-baseline.json
  cache:
    key: gpu-baseline-$CI_JOB_NAME_SLUG
    paths: [.gpu-baseline.json]
    # This lets merge requests read main's cache. They can also write to it, unless their jobs have `policy: pull`.
    unprotect: true
  script:
    - ci-gpu run -- pytest tests/
    - |
      if [ "$CI_COMMIT_BRANCH" = "$CI_DEFAULT_BRANCH" ]; then
        ci-gpu baseline add "$CI_GPU_BASELINE" "$CI_GPU_DIR"
      elif [ -e "$CI_GPU_BASELINE" ]; then
        ci-gpu check --max-memory-growth 10%
      fi
