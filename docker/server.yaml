# A server on a host of its own (docs/docker.md).
#   FEDGRAPH_UID=$(id -u) FEDGRAPH_GID=$(id -g) FEDGRAPH_CERTS=$PWD/certs/server \
#     docker compose -f docker/server.yaml up --build
name: fedgraph-server

x-job: &job
  image: fedgraph:local
  pull_policy: never
  # Only its owner can read a key, so the container runs as the owner of FEDGRAPH_CERTS.
  user: "${FEDGRAPH_UID:?set it to the output of id -u}:${FEDGRAPH_GID:?set it to the output of id -g}"
  init: true
  read_only: true
  tmpfs: ["/tmp:mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  prepare:
    <<: *job
    # Docker gives new folders and volumes to root. This hands them to the user of the other service.
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: {TORCH: "${FEDGRAPH_TORCH:-cpu}", EXTRAS: "${FEDGRAPH_EXTRAS:-}"}
    user: "0:0"
    cap_add: [CHOWN]
    network_mode: none
    entrypoint:
      - sh
      - -c
      - chown --from=0 "$$0" "$$@" || echo Going on, as the mounts of Colima and Lima refuse chown and need none.
      - "${FEDGRAPH_UID:-}:${FEDGRAPH_GID:-}"
    command: [/runs]
    volumes:
      - ./runs:/runs

  server:
    <<: *job
    restart: on-failure:10
    healthcheck:
      test: [CMD, fedgraph, health, "address=127.0.0.1:9091"]
      interval: 30s
      timeout: 20s
      start_period: 180s
      start_interval: 3s
    depends_on:
      prepare: {condition: service_completed_successfully}
    command: >-
      server address=0.0.0.0:9090 certs=/certs health=127.0.0.1:9091 resume=true out=/runs/${FEDGRAPH_RUN:-run}
      ${FEDGRAPH_ARGS:-}
    ports:
      - "${FEDGRAPH_PORT:-9090}:9090"
      # Something listens here only with FEDGRAPH_ARGS="runtime=superlink superlink.port=9092".
      - "${FEDGRAPH_SUPERLINK_PORT:-9092}:${FEDGRAPH_SUPERLINK_PORT:-9092}"
    volumes:
      - ./runs:/runs
      - type: bind
        source: ${FEDGRAPH_CERTS:?set it to the absolute path of the certificate folder of the server}
        target: /certs
        read_only: true
        bind: {create_host_path: false}
