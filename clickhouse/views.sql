-- The views that the other files read. Run this once, in the database that holds otel_traces.

-- One row for each event. A missing attribute is an empty string in ClickHouse, and NULL here.
CREATE OR REPLACE VIEW ci_gpu_events AS
SELECT
    run_id,
    nullIf(resource['cicd.pipeline.task.name'], '') AS job,
    coalesce(nullIf(resource['ci.gpu.job.key'], ''), job) AS job_key,
    nullIf(resource['cicd.pipeline.task.run.id'], '') AS job_id,
    nullIf(resource['host.name'], '') AS host,
    span['gpu.scope'] = 'simulated' AS simulated,
    span_start_ns,
    span_end_ns,
    toInt64OrNull(span['gpu.sample.interval_ms']) * 1000000 AS interval_ns,
    event,
    time,
    attributes,
    nullIf(attributes['gpu.uuid'], '') AS uuid,
    toInt64OrNull(attributes['gpu.utilization']) AS utilization,
    toInt64OrNull(attributes['gpu.memory.used']) AS memory_used_bytes,
    coalesce(toInt64OrNull(attributes['gpu.memory.peak']), memory_used_bytes) AS memory_peak_bytes,
    toInt64OrNull(attributes['gpu.memory.total']) AS memory_total_bytes
FROM
(
    SELECT
        ResourceAttributes['ci.gpu.run.id'] AS run_id,
        ResourceAttributes AS resource,
        SpanAttributes AS span,
        toUnixTimestamp64Nano(Timestamp) AS span_start_ns,
        span_start_ns + toInt64(Duration) AS span_end_ns,
        Events.Name AS names,
        Events.Timestamp AS times,
        Events.Attributes AS maps
    FROM otel_traces
    WHERE SpanName IN ('ci.gpu.samples', 'ci.gpu.job') AND Timestamp >= {since:DateTime}
    LIMIT 1 BY run_id, SpanId -- a batch that was sent twice counts once
)
ARRAY JOIN names AS event, times AS time, maps AS attributes;

-- The runs whose ci.gpu.job span has come. That of a killed run comes only with `ci-gpu flush`.
CREATE OR REPLACE VIEW ci_gpu_closed_run_ids AS
SELECT ResourceAttributes['ci.gpu.run.id'] AS run_id
FROM otel_traces
WHERE SpanName = 'ci.gpu.job' AND Timestamp >= {since:DateTime};

-- The events of all other runs, with the time for which each sample counts: until the next, for one
-- interval at most, and never into a gap. This sorts in memory, which is why closed runs are left out.
CREATE OR REPLACE VIEW ci_gpu_open_run_events AS
WITH
    toUnixTimestamp64Nano(time) AS time_ns,
    min(if(event IN ('ci.gpu.sample', 'ci.gpu.gap'), time_ns, NULL)) OVER later_of_device AS next_tick_ns,
    min(if(event = 'ci.gpu.gap' AND uuid IS NULL, time_ns, NULL)) OVER later_of_run AS next_gap_ns
SELECT
    *,
    min(span_start_ns) OVER run AS run_start_ns,
    max(span_end_ns) OVER run AS run_end_ns,
    least(time_ns + interval_ns, ifNull(next_tick_ns, run_end_ns), ifNull(next_gap_ns, run_end_ns))
        - time_ns AS counts_ns
FROM ci_gpu_events(since = {since:DateTime})
WHERE run_id NOT IN (SELECT run_id FROM ci_gpu_closed_run_ids(since = {since:DateTime}))
WINDOW
    run AS (PARTITION BY run_id),
    later_of_run AS (PARTITION BY run_id ORDER BY time DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING),
    later_of_device AS
        (PARTITION BY run_id, uuid ORDER BY time DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING);

-- One row for each device in each run. A closed run has its own totals, and an open one's are added up.
CREATE OR REPLACE VIEW ci_gpu_device_runs AS
WITH
    event = 'ci.gpu.sample' AS is_sample,
    event = 'ci.gpu.device' AS is_total,
    is_sample AND memory_used_bytes IS NOT NULL AS has_memory,
    ifNull(toInt64OrNull(attributes['gpu.sample.count']), 1) AS tick_count,
    -- Samples may be downsampled on the wire, so the length of a closed run's tick comes from its totals.
    anyIf((span_end_ns - span_start_ns) / nullIf(toInt64OrNull(attributes['gpu.tick.count']), 0), is_total)
        AS tick_ns,
    -- A first sample that takes over a second has missed a part of the job.
    least(toUnixTimestamp64Nano(minIf(time, is_sample)), min(ifNull(run_start_ns, span_start_ns)) + 1000000000)
        AS expected_from_ns
SELECT
    run_id,
    job,
    job_key,
    host,
    simulated,
    uuid,
    fromUnixTimestamp64Nano(min(ifNull(run_start_ns, span_start_ns))) AS start,
    anyIf(nullIf(attributes['gpu.name'], ''), is_sample OR is_total) AS device,
    coalesce(anyIf(nullIf(attributes['gpu.memory.pool'], ''), is_total), uuid) AS memory_pool,
    coalesce(
        anyIf(toInt64OrNull(attributes['gpu.busy_ms']), is_total) / 1e3,
        sumIf(counts_ns, is_sample AND utilization > 0) / 1e9,
        0
    ) AS busy_s,
    coalesce(
        anyIf(toInt64OrNull(attributes['gpu.idle_ms']), is_total) / 1e3,
        sumIf(counts_ns, is_sample AND utilization = 0) / 1e9,
        0
    ) AS idle_s,
    coalesce(
        anyIf(toInt64OrNull(attributes['gpu.unknown_ms']), is_total) / 1e3,
        any(run_end_ns - run_start_ns) / 1e9 - busy_s - idle_s
    ) AS unknown_s,
    max(memory_peak_bytes) AS peak_bytes,
    max(memory_total_bytes) AS total_bytes,
    ifNull(
        coalesce(tick_ns * sumIfOrNull(tick_count, has_memory), toFloat64(sumIf(counts_ns, has_memory)))
            >= 0.8 * (max(ifNull(run_end_ns, span_end_ns)) - expected_from_ns),
        0
    ) AS memory_is_known,
    countIf(event = 'ci.gpu.fault') AS fault_count,
    countIf(attributes['gpu.fault.blame'] = 'hardware') AS hardware_fault_count
FROM
(
    SELECT * FROM ci_gpu_open_run_events(since = {since:DateTime})
    UNION ALL
    SELECT *, NULL AS run_start_ns, NULL AS run_end_ns, NULL AS counts_ns
    FROM ci_gpu_events(since = {since:DateTime})
    WHERE run_id IN (SELECT run_id FROM ci_gpu_closed_run_ids(since = {since:DateTime}))
)
WHERE uuid IS NOT NULL
GROUP BY run_id, job, job_key, host, simulated, uuid;

-- The spans with totals: of jobs, and with CI_GPU_TEST_SPANS of tests.
CREATE OR REPLACE VIEW ci_gpu_total_spans AS
SELECT
    ResourceAttributes['ci.gpu.run.id'] AS run_id,
    nullIf(ResourceAttributes['cicd.pipeline.task.name'], '') AS job,
    coalesce(nullIf(ResourceAttributes['ci.gpu.job.key'], ''), job) AS job_key,
    nullIf(ResourceAttributes['cicd.pipeline.task.run.id'], '') AS job_id,
    nullIf(ResourceAttributes['cicd.pipeline.task.run.url.full'], '') AS url,
    nullIf(ResourceAttributes['host.name'], '') AS host,
    SpanAttributes['gpu.scope'] = 'simulated' AS simulated,
    Timestamp AS start,
    Duration / 1e9 AS duration_s,
    SpanName AS span_name,
    SpanAttributes AS span
FROM otel_traces
WHERE (SpanName = 'ci.gpu.job' OR startsWith(SpanName, 'ci.gpu.test')) AND Timestamp >= {since:DateTime}
LIMIT 1 BY run_id, SpanId;

-- One row for each closed run, with its verdict, and the time in which all its devices were idle by cause.
CREATE OR REPLACE VIEW ci_gpu_runs AS
SELECT
    * EXCEPT (span_name, span),
    toInt64OrNull(span['gpu.device.count']) AS device_count,
    nullIf(span['cicd.pipeline.task.run.result'], '') AS result,
    nullIf(span['ci.gpu.verdict.cause'], '') AS verdict,
    nullIf(span['ci.gpu.verdict.kind'], '') AS verdict_kind,
    if(verdict IS NULL, NULL, span['ci.gpu.verdict.retry'] = 'true') AS retry,
    nullIf(span['ci.gpu.verdict.test'], '') AS verdict_test,
    nullIf(span['ci.gpu.verdict.message'], '') AS verdict_message,
    toInt64OrNull(span['gpu.busy_ms']) / 1e3 AS busy_s,
    toInt64OrNull(span['gpu.idle_ms']) / 1e3 AS idle_s,
    toInt64OrNull(span['gpu.unknown_ms']) / 1e3 AS unknown_s,
    toInt64OrNull(span['gpu.idle.cpu_ms']) / 1e3 AS idle_cpu_s,
    toInt64OrNull(span['gpu.idle.disk_ms']) / 1e3 AS idle_disk_s,
    toInt64OrNull(span['gpu.idle.network_ms']) / 1e3 AS idle_network_s,
    toInt64OrNull(span['gpu.idle.waiting_ms']) / 1e3 AS idle_waiting_s,
    toInt64OrNull(span['gpu.idle.unknown_ms']) / 1e3 AS idle_unknown_s
FROM ci_gpu_total_spans(since = {since:DateTime})
WHERE span_name = 'ci.gpu.job';

-- One row for each run of each test, with its memory.
CREATE OR REPLACE VIEW ci_gpu_tests AS
SELECT
    * EXCEPT (span_name, span),
    span['test.case.name'] AS test,
    nullIf(span['ci.gpu.test.outcome'], '') AS outcome,
    toInt64OrNull(span['gpu.memory.need']) AS need_bytes,
    nullIf(span['gpu.memory.need_basis'], '') AS need_basis,
    toInt64OrNull(span['gpu.memory.own']) AS own_bytes,
    toInt64OrNull(span['gpu.memory.held']) AS held_bytes
FROM ci_gpu_total_spans(since = {since:DateTime})
WHERE span_name != 'ci.gpu.job';
