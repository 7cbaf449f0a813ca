# What tests/docker cannot show without a Docker engine: the image builds, and the containers train.
name: compose

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  up:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
        service: ["", superlink]
        include:
          - {service: "", run: demo, extras: ""}
          - {service: superlink, run: demo-superlink, extras: "molecules,tensorboard"}
    env:
      COMPOSE_FILE: docker/compose.yaml
      FEDGRAPH_ARGS: rounds=3
      FEDGRAPH_EXTRAS: ${{ matrix.extras }}
      SERVICE: ${{ matrix.service }}
      RUN: docker/runs/${{ matrix.run }}
    steps:
      - uses: actions/checkout@v4
      - name: Train, then start again on the finished run
        run: |
          for _ in first second; do
            docker compose up --build ${SERVICE:+"$SERVICE"}
            # `up` exits with 0 whatever its containers do.
            docker compose --profile superlink ps --all --quiet | xargs docker wait > "$RUNNER_TEMP/statuses"
            test "$(sort -u "$RUNNER_TEMP/statuses")" = 0
            jq --exit-status '.rounds == 3 and (.clients | length) == 3' "$RUN/summary.json"
            test "$(wc -l < "$RUN/metrics.jsonl")" = 3
          done
      - name: Show the logs
        if: failure()
        run: docker compose --profile superlink logs --timestamps
