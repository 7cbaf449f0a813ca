# Written by `fedgraph compose`. docs/docker.md in fedgraph's repository describes it.
#   docker compose -f FILE up --build              trains, and leaves the run in runs/ beside this file
#   docker compose -f FILE up --build superlink    the same over Flower's SuperLink and SuperNodes
# FEDGRAPH_ARGS holds Hydra overrides for the server, and FEDGRAPH_CLIENT_ARGS for the clients.
name: fedgraph

x-job: &job
  image: "fedgraph:local"
  pull_policy: never
  user: "${FEDGRAPH_UID:-1000}:${FEDGRAPH_GID:-1000}"
  init: true
  read_only: true
  tmpfs: ["/tmp:mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-party: &party
  <<: *job
  restart: on-failure:3
  environment:
    no_proxy: server,superlink
  healthcheck:
    test: [CMD, fedgraph, health, "address=127.0.0.1:9091"]
    interval: 30s
    timeout: 20s
    start_period: 180s
    start_interval: 3s

services:
  prepare:
    <<: *job
    # Docker gives new folders and volumes to root. This hands them to the user of the other services.
    pull_policy: build
    build:
      context: ".."
      dockerfile: docker/Dockerfile
      args: {TORCH: "${FEDGRAPH_TORCH:-cpu}", EXTRAS: "${FEDGRAPH_EXTRAS:-}"}
    user: "0:0"
    cap_add: [CHOWN]
    network_mode: none
    entrypoint:
      - sh
      - -c
      - chown --from=0 "$$0" "$$@" || echo Going on, as the mounts of Colima and Lima refuse chown and need none.
      - "${FEDGRAPH_UID:-1000}:${FEDGRAPH_GID:-1000}"
    command: [/runs, /certs, /parts, /state-client-0, /state-client-1, /state-client-2]
    volumes:
      - ./runs:/runs
      - certs:/certs
      - parts:/parts
      - state-client-0:/state-client-0
      - state-client-1:/state-client-1
      - state-client-2:/state-client-2

  partition:
    <<: *job
    command: >-
      partition clients=3 out=/parts overwrite=true
      ${FEDGRAPH_PARTITION_ARGS:-}
    volumes:
      - parts:/parts
    depends_on:
      prepare: {condition: service_completed_successfully}

  certs:
    <<: *job
    network_mode: none
    command: ["certs", "names=[client-0,client-1,client-2]", "hosts=[server,superlink]", "out=/certs"]
    volumes:
      - certs:/certs
    depends_on:
      prepare: {condition: service_completed_successfully}

  server:
    <<: *party
    command: >-
      server address=0.0.0.0:9090 certs=/certs health=127.0.0.1:9091 resume=true clients=3 linger=600
      out=/runs/${FEDGRAPH_RUN:-demo}
      ${FEDGRAPH_ARGS:-}
    volumes:
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: "server", nocopy: true}}
      - ./runs:/runs
    depends_on:
      certs: {condition: service_completed_successfully}

  client-0:
    <<: *party
    command: >-
      client address=server:9090 certs=/certs health=127.0.0.1:9091 folder=/partition out=/state wait=120
      'allow=[features]'
      ${FEDGRAPH_CLIENT_ARGS:-}
    volumes:
      - {type: volume, source: parts, target: /partition, read_only: true, volume: {subpath: "client-0", nocopy: true}}
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: "client-0", nocopy: true}}
      - state-client-0:/state
    depends_on:
      certs: {condition: service_completed_successfully}
      partition: {condition: service_completed_successfully}
      server: {condition: service_healthy}

  client-1:
    <<: *party
    command: >-
      client address=server:9090 certs=/certs health=127.0.0.1:9091 folder=/partition out=/state wait=120
      'allow=[features]'
      ${FEDGRAPH_CLIENT_ARGS:-}
    volumes:
      - {type: volume, source: parts, target: /partition, read_only: true, volume: {subpath: "client-1", nocopy: true}}
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: "client-1", nocopy: true}}
      - state-client-1:/state
    depends_on:
      certs: {condition: service_completed_successfully}
      partition: {condition: service_completed_successfully}
      server: {condition: service_healthy}

  client-2:
    <<: *party
    command: >-
      client address=server:9090 certs=/certs health=127.0.0.1:9091 folder=/partition out=/state wait=120
      'allow=[features]'
      ${FEDGRAPH_CLIENT_ARGS:-}
    volumes:
      - {type: volume, source: parts, target: /partition, read_only: true, volume: {subpath: "client-2", nocopy: true}}
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: "client-2", nocopy: true}}
      - state-client-2:/state
    depends_on:
      certs: {condition: service_completed_successfully}
      partition: {condition: service_completed_successfully}
      server: {condition: service_healthy}

  superlink:
    <<: *party
    # It depends on its clients, so that naming it starts them too.
    profiles: [superlink]
    command: >-
      server address=0.0.0.0:9090 certs=/certs health=127.0.0.1:9091 resume=true clients=3 linger=600
      runtime=superlink rounds=10 out=/runs/${FEDGRAPH_RUN:-demo}-superlink
      ${FEDGRAPH_ARGS:-}
    volumes:
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: "server", nocopy: true}}
      - ./runs:/runs
    depends_on:
      certs: {condition: service_completed_successfully}
      superlink-client-0: {condition: service_started}
      superlink-client-1: {condition: service_started}
      superlink-client-2: {condition: service_started}

  superlink-client-0:
    <<: *party
    profiles: [superlink]
    command: >-
      client address=superlink:9090 certs=/certs health=127.0.0.1:9091 folder=/partition out=/state
      wait=120 'allow=[features]' runtime=superlink
      ${FEDGRAPH_CLIENT_ARGS:-}
    volumes:
      - {type: volume, source: parts, target: /partition, read_only: true, volume: {subpath: "client-0", nocopy: true}}
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: "client-0", nocopy: true}}
      - state-client-0:/state
    depends_on:
      certs: {condition: service_completed_successfully}
      partition: {condition: service_completed_successfully}

  superlink-client-1:
    <<: *party
    profiles: [superlink]
    command: >-
      client address=superlink:9090 certs=/certs health=127.0.0.1:9091 folder=/partition out=/state
      wait=120 'allow=[features]' runtime=superlink
      ${FEDGRAPH_CLIENT_ARGS:-}
    volumes:
      - {type: volume, source: parts, target: /partition, read_only: true, volume: {subpath: "client-1", nocopy: true}}
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: "client-1", nocopy: true}}
      - state-client-1:/state
    depends_on:
      certs: {condition: service_completed_successfully}
      partition: {condition: service_completed_successfully}

  superlink-client-2:
    <<: *party
    profiles: [superlink]
    command: >-
      client address=superlink:9090 certs=/certs health=127.0.0.1:9091 folder=/partition out=/state
      wait=120 'allow=[features]' runtime=superlink
      ${FEDGRAPH_CLIENT_ARGS:-}
    volumes:
      - {type: volume, source: parts, target: /partition, read_only: true, volume: {subpath: "client-2", nocopy: true}}
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: "client-2", nocopy: true}}
      - state-client-2:/state
    depends_on:
      certs: {condition: service_completed_successfully}
      partition: {condition: service_completed_successfully}

volumes:
  certs:
  parts:
  state-client-0:
  state-client-1:
  state-client-2:
