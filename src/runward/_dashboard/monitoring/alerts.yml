groups:
  - name: runward
    rules:
      - alert: RunwardRunPaused
        expr: runward_controller_state{state="PAUSED"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} is paused"
          description: "Nothing new starts until it is resumed. See: runward why {{ $labels.run }}"

      - alert: RunwardRunUnattended
        expr: runward_controller_state{state="UNATTENDED"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} has no controller"
          description: "Carry it on with: runward resume {{ $labels.run }}"

      # An aborted run keeps its pending validations for a resume, and those are no backlog.
      - alert: RunwardValidationBacklog
        expr: |
          runward_validations{status="PENDING_VALIDATION"} > 5
          unless ignoring (state, status)
          runward_controller_state{state=~"FINISHED|ERRORED|ABORTED|UNATTENDED"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has {{ $value }} validations pending"
          description: "Their checkpoints can't be deleted. Raise max_in_flight, or validate less often."
