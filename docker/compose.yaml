# A fleet on one machine: the head's three services, and two agents of unequal speed. See docs/deploy.md.
# The agents share no folder with each other or with the head: a job's files travel through the head.
x-common: &common
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  restart: unless-stopped
  depends_on:
    setup: {condition: service_completed_successfully}

x-head: &head
  <<: *common
  image: localhost/uniorch-head
  volumes:
    - head:/var/lib/uniorch

x-agent: &agent
  <<: *common
  image: localhost/uniorch-cpu
  shm_size: 1gb
  command: serve hal --listen 0.0.0.0:7463 --head gateway:7460 --token-file /join/token --ca /join/ca.pem
  healthcheck: {test: uniorch health hal, interval: 30s, timeout: 20s, start_period: 60s}

services:
  setup:
    image: localhost/uniorch-head
    build: {context: .., dockerfile: docker/Dockerfile, target: head}
    entrypoint: uniorch-setup /join gateway hhem tccl ${UNIORCH_HOST:-localhost}
    healthcheck: {test: [NONE]}
    volumes:
      - head:/var/lib/uniorch
      - join:/join

  gateway:
    <<: *head
    command: serve gateway --listen 0.0.0.0:7460 --page 0.0.0.0:7464 --hhem hhem:7461 --tccl tccl:7462
    healthcheck: {test: uniorch health gateway, interval: 30s, timeout: 20s, start_period: 60s}
    ports:
      - ${UNIORCH_BIND:-127.0.0.1}:7460:7460
      - ${UNIORCH_BIND:-127.0.0.1}:7464:7464
    volumes:
      - head:/var/lib/uniorch
      # For commands that are run in this container.
      - ${UNIORCH_WORK:-work}:${UNIORCH_WORK:-/work}
      - ../examples:/examples:ro

  hhem:
    <<: *head
    command: serve hhem --listen 0.0.0.0:7461 --tccl tccl:7462
    healthcheck: {test: uniorch health hhem, interval: 30s, timeout: 20s, start_period: 60s}

  tccl:
    <<: *head
    command: serve tccl --listen 0.0.0.0:7462 --hhem hhem:7461
    healthcheck: {test: uniorch health tccl, interval: 30s, timeout: 20s, start_period: 60s}

  # An agent offers one device for each whole core of its limit, and at least one. Its host name names the node.
  fast:
    <<: *agent
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    hostname: fast
    cpus: 1.0
    volumes:
      - fast:/var/lib/uniorch
      - join:/join:ro

  slow:
    <<: *agent
    hostname: slow
    cpus: 0.5
    volumes:
      - slow:/var/lib/uniorch
      - join:/join:ro

volumes:
  head:
  join:
  work:
  fast:
  slow:
