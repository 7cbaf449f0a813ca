# A client on a host of its own (docs/docker.md). It needs no inbound port.
#   FEDGRAPH_UID=$(id -u) FEDGRAPH_GID=$(id -g) FEDGRAPH_CERTS=$PWD/certs/client-0 \
#     FEDGRAPH_PARTITION=$PWD/parts/client-0 FEDGRAPH_SERVER=HOST:9090 FEDGRAPH_ALLOW=features \
#     docker compose -f docker/client.yaml up --build
name: fedgraph-client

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
    command: [/state]
    volumes:
      - state:/state

  client:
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
      client address=${FEDGRAPH_SERVER:?set it to HOST:PORT of the server} certs=/certs health=127.0.0.1:9091
      folder=/partition out=/state allow=${FEDGRAPH_ALLOW:-none}
      ${FEDGRAPH_CLIENT_ARGS:-}
    volumes:
      - state:/state
      - type: bind
        source: ${FEDGRAPH_PARTITION:?set it to the absolute path of the partition folder of this client}
        target: /partition
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${FEDGRAPH_CERTS:?set it to the absolute path of the certificate folder of this client}
        target: /certs
        read_only: true
        bind: {create_host_path: false}

volumes:
  state:
