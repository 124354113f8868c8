# For `promtool test rules`, beside a copy of alerts.yml. There is a sample every minute.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - series: runward_controller_state{run="stuck", state="PAUSED"}
        values: 1x10
      - series: runward_controller_state{run="resumed", state="PAUSED"}
        values: 1 1 1 0x7
    alert_rule_test:
      - {alertname: RunwardRunPaused, eval_time: 2m, exp_alerts: []}
      - alertname: RunwardRunPaused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {run: stuck, state: PAUSED, severity: warning}
            exp_annotations:
              summary: stuck is paused
              description: "Nothing new starts until it is resumed. See: runward why stuck"

  - interval: 1m
    input_series:
      - series: runward_controller_state{run="left", state="UNATTENDED"}
        values: 1x5
      - series: runward_controller_state{run="resumed", state="UNATTENDED"}
        values: 1 0x4
    alert_rule_test:
      - {alertname: RunwardRunUnattended, eval_time: 1m, exp_alerts: []}
      - alertname: RunwardRunUnattended
        eval_time: 3m
        exp_alerts:
          - exp_labels: {run: left, state: UNATTENDED, severity: critical}
            exp_annotations:
              summary: left has no controller
              description: "Carry it on with: runward resume left"

  - interval: 1m
    input_series:
      - series: runward_validations{run="behind", status="PENDING_VALIDATION"}
        values: 6x20
      - series: runward_controller_state{run="behind", state="ABORTED"}
        values: 0x20
      - series: runward_validations{run="keeping-up", status="PENDING_VALIDATION"}
        values: 5x20
      - series: runward_validations{run="keeping-up", status="VALIDATED"}
        values: 9x20
      - series: runward_validations{run="aborted", status="PENDING_VALIDATION"}
        values: 9x20
      - series: runward_controller_state{run="aborted", state="ABORTED"}
        values: 1x20
    alert_rule_test:
      - {alertname: RunwardValidationBacklog, eval_time: 14m, exp_alerts: []}
      - alertname: RunwardValidationBacklog
        eval_time: 16m
        exp_alerts:
          - exp_labels: {run: behind, status: PENDING_VALIDATION, severity: warning}
            exp_annotations:
              summary: behind has 6 validations pending
              description: Their checkpoints can't be deleted. Raise max_in_flight, or validate less often.
