# promtool test rules deploy/monitoring/alerts.test.yaml
# In each case, the other series come close to the rule and must stay quiet.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="standfast", instance="gone"}', values: 0x10}
      - {series: 'up{job="standfast", instance="restarted"}', values: 1x7 0 0 0}
      - {series: 'up{job="other", instance="other"}', values: 0x10}
    alert_rule_test:
      - alertname: StandfastDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: standfast, instance: gone}
            exp_annotations: {summary: "gone does not answer, or refuses the metrics token."}

  - interval: 1m
    input_series:
      - {series: 'standfast_model_ready{instance="empty", model="never-loaded"}', values: 0x30}
      - {series: 'standfast_kv_pages{instance="empty", model="never-loaded"}', values: 0x30}
      - {series: 'standfast_model_ready{instance="a", model="good"}', values: 1x30}
      - {series: 'standfast_kv_pages{instance="a", model="good"}', values: 64x30}
      - {series: 'standfast_model_ready{instance="a", model="removed"}', values: 1 0x30}
      - {series: 'standfast_kv_pages{instance="a", model="removed"}', values: 64 0x30}
      - {series: 'standfast_model_ready{instance="a", model="broken"}', values: 1 0x30}
      - {series: 'standfast_kv_pages{instance="a", model="broken"}', values: 64x30}
    alert_rule_test:
      - {alertname: StandfastServesNothing, eval_time: 20m}
      - alertname: StandfastServesNothing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: empty}
            exp_annotations: {summary: No model serves on empty. `standfast status` says why.}
      - alertname: StandfastModelDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: broken}
            exp_annotations: {summary: "broken is loaded on a, but does not serve."}

  - interval: 1m
    input_series:
      - {series: 'standfast_model_load_failed{instance="a", model="truncated"}', values: 1x10}
      - {series: 'standfast_model_load_failed{instance="a", model="loaded-at-last"}', values: 1x8 0 0}
      - {series: 'standfast_model_load_failed{instance="a", model="good"}', values: 0x10}
    alert_rule_test:
      - alertname: StandfastModelFailsToLoad
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: truncated}
            exp_annotations: {summary: "truncated fails to load on a. `standfast status` says why."}

  - interval: 1m
    input_series:
      - {series: 'standfast_requests_total{namespace="full", component="front"}', values: 0+100x15}
      - {series: 'standfast_requests_total{namespace="full", component="worker"}', values: 0+100x15}
      - {series: 'standfast_refusals_total{namespace="full", code="overloaded"}', values: 0+6x15}
      - {series: 'up{job="standfast", namespace="never-served"}', values: 1x15}
      - {series: 'standfast_refusals_total{namespace="never-served", code="model_unavailable"}', values: 0+1x15}
      - {series: 'standfast_requests_total{namespace="well"}', values: 0+100x15}
      - {series: 'standfast_refusals_total{namespace="well", code="overloaded"}', values: 0+4x15}
      - {series: 'standfast_refusals_total{namespace="well", code="rate_limit_exceeded"}', values: 0+500x15}
    alert_rule_test:
      - alertname: StandfastRequestsFail
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: full}
            exp_annotations: {summary: More than one request fails for every twenty that are served.}
          - exp_labels: {severity: critical, namespace: never-served}
            exp_annotations: {summary: More than one request fails for every twenty that are served.}

  - interval: 1m
    input_series:
      - {series: 'standfast_backoff_seconds{instance="a", role="executor"}', values: 0 1 4 16}
      - {series: 'standfast_backoff_seconds{instance="a", role="gateway"}', values: 0 1 0 1}
      - {series: 'standfast_recoveries_total{instance="shaky"}', values: 0+1x40}
      - {series: 'standfast_recoveries_total{instance="upgraded"}', values: 0x25 50x15}
    alert_rule_test:
      - alertname: StandfastCrashLoop
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, role: executor}
            exp_annotations: {summary: The executor on a keeps crashing.}
      - alertname: StandfastManyRecoveries
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: warning, instance: shaky}
            exp_annotations: {summary: Processes on shaky are replaced again and again.}

  - interval: 1m
    input_series:
      - {series: 'standfast_queue_wait_seconds_bucket{model="slow", le="10"}', values: 0+90x20}
      - {series: 'standfast_queue_wait_seconds_bucket{model="slow", le="30"}', values: 0+100x20}
      - {series: 'standfast_queue_wait_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'standfast_queue_wait_seconds_bucket{model="quick", le="10"}', values: 0+97x20}
      - {series: 'standfast_queue_wait_seconds_bucket{model="quick", le="30"}', values: 0+100x20}
      - {series: 'standfast_queue_wait_seconds_bucket{model="quick", le="+Inf"}', values: 0+100x20}
      - {series: 'standfast_preemptions_total{instance="a", model="slow"}', values: 0+10x20}
      - {series: 'standfast_preemptions_total{instance="a", model="quick"}', values: 0+5x20}
    alert_rule_test:
      - alertname: StandfastQueueIsSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations: {summary: One in twenty requests for slow waits over 10 s in the queue.}
      - alertname: StandfastShortOfKvPages
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: slow}
            exp_annotations: {summary: Requests for slow on a keep giving up their KV pages.}

  - interval: 1m
    input_series:
      - {series: 'standfast_ledger_backlog_bytes{instance="full"}', values: 0+100000x6}
      - {series: 'standfast_ledger_backlog_bytes{instance="busy"}', values: 50000x6}
    alert_rule_test:
      - alertname: StandfastBillsWait
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: full}
            exp_annotations: {summary: "Bills wait on full, most likely since its disk is full."}

  - interval: 1m
    input_series:
      - {series: 'standfast_store_up{instance="a"}', values: 1x12 0 0 0}
      - {series: 'standfast_store_up{instance="b"}', values: 1x13 0 0}
      - {series: 'standfast_nodes_ready{instance="a", component="front", model="lonely"}', values: 1x15}
      - {series: 'standfast_nodes_ready{instance="a", component="front", model="updating"}', values: 2x5 1x9}
    alert_rule_test:
      - alertname: StandfastStoreDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a cannot reach the shared store, so it hears of no revocation and keeps its bills."}
      - alertname: StandfastNoSpareWorker
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, component: front, model: lonely}
            exp_annotations: {summary: "a has one worker for lonely, whose loss would end its streams."}
