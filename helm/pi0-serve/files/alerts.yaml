groups:
  - name: pi0-serve
    rules:
      - alert: Pi0NoReplicaReady
        expr: absent(pi0_ready{job="pi0-serve"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica takes new robots.
      - alert: Pi0RobotsStarving
        expr: >-
          rate(pi0_robot_starved_ticks_total{job="pi0-serve"}[5m])
          / rate(pi0_robot_ticks_total{job="pi0-serve"}[5m]) > 0.001
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Moving robots run out of actions. Compare the round trip with the server's time.
      # A robot that failed over is cut off from its old replica too, but the fleet has not shrunk.
      - alert: Pi0RobotCutOff
        expr: >-
          sum(pi0_robots_cut_off{job="pi0-serve"}) > 0
          and sum(pi0_robots{job="pi0-serve"})
          < max_over_time(sum(pi0_robots{job="pi0-serve"})[11m:15s])
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: A robot has fallen silent, or left without a word. pi0-ctl robots names it.
      - alert: Pi0DeadlinesMissed
        expr: >-
          rate(pi0_deadlines_missed_total{job="pi0-serve"}[5m])
          / ignoring (outcome) rate(pi0_requests_total{job="pi0-serve", outcome="chunk"}[5m]) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of chunks leave after their deadline.
      - alert: Pi0FleetFull
        expr: >-
          sum(pi0_spare_robots{job="pi0-serve"}) == 0
          and sum(rate(pi0_robots_refused_total{job="pi0-serve"}[5m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Robots are turned away. Add a replica.
      - alert: Pi0ClientsTurnedAway
        expr: rate(pi0_requests_total{job="pi0-serve", outcome="busy"}[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The robots leave no time for other clients. Give those a replica of their own.
      - alert: Pi0TokenFileDamaged
        expr: pi0_token_file_problems{job="pi0-serve"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The token file is damaged or unreadable, so a restart would fail. The log says where.
      - alert: Pi0InferenceFailing
        expr: increase(pi0_requests_total{job="pi0-serve", outcome="inference_failed"}[5m]) > 2
        labels: {severity: critical}
        annotations:
          summary: The model fails, or gives what is no action. See the replica's log.
      - alert: Pi0RequestsRefused
        expr: rate(pi0_refusals_total{job="pi0-serve"}[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A robot keeps being refused. The cause label says why.
      - alert: Pi0StatesOutOfRange
        expr: >-
          rate(pi0_states_out_of_range_total{job="pi0-serve"}[5m])
          / ignoring (outcome) rate(pi0_requests_total{job="pi0-serve", outcome="chunk"}[5m]) > 0.01
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A robot's state is far from the training data, but is served. The log names the robot.
      - alert: Pi0SlowEnginePath
        expr: pi0_engine_fallback{job="pi0-serve"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica fell back to a slower path. Its start-up log says why.
      - alert: Pi0UpdateFailed
        expr: pi0_policies_problems{job="pi0-serve"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            The policies file could not be applied. Robots keep what they had, but a restart may fail.
            The replica's log says why.
      - alert: Pi0UpdateStuck
        expr: pi0_policies_loading{job="pi0-serve"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A checkpoint has been loading for half an hour. The log says how far it is.
