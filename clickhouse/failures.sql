-- Failed runs by job, cause and kind.
SELECT
    job_key,
    simulated,
    verdict,
    verdict_kind,
    count() AS runs,
    countIf(retry) AS runs_to_retry,
    nullIf(topK(1)(verdict_test)[1], '') AS most_named_test,
    argMax(verdict_message, start) AS latest_message
FROM ci_gpu_runs(since = {since:DateTime})
WHERE verdict IS NOT NULL
GROUP BY job_key, simulated, verdict, verdict_kind
ORDER BY runs DESC, job_key, verdict, verdict_kind;
