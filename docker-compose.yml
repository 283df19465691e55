# docker compose up                        demo data, at grpc://127.0.0.1:50051 and http://127.0.0.1:8080
# docker compose up --scale worker=8       with further workers, in containers of their own
# docker compose exec gateway batchwell reload grpc://127.0.0.1:50051   after an edit, or new data
# docker compose --profile prometheus up   with Prometheus, at http://127.0.0.1:9090
#
# BATCHWELL_DATA and BATCHWELL_PIPELINES name your data folder and pipelines file.
# BATCHWELL_TOKEN sets a token and opens the ports to the network. docs/deploy.md has the rest.
name: batchwell

x-container: &container
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "3"}

x-batchwell: &batchwell
  <<: *container
  build:
    context: .
    dockerfile: docker/Dockerfile
    args:
      EXTRAS: ${BATCHWELL_EXTRAS:-service}
  user: ${BATCHWELL_USER:-10001:10001}
  init: true
  read_only: true
  tmpfs: [/tmp]
  networks: [default, broker]
  depends_on:
    redis: {condition: service_healthy}
  stop_grace_period: 35s  # a worker may take 25 s to finish its tasks
  healthcheck:
    test: [CMD, python, -I, /opt/batchwell/healthcheck.py]
    interval: 10s
    timeout: 10s
    start_period: 1h  # for the first scan of a large set; it ends with the first success

x-environment: &environment
  BATCHWELL_REDIS: ${BATCHWELL_SHARED_REDIS:-redis://redis:6379}
  BATCHWELL_INDEX_STORE: ${BATCHWELL_INDEX_STORE:-}
  BATCHWELL_LOG_FORMAT: ${BATCHWELL_LOG_FORMAT:-plain}
  # One user could not write to the folders that another has left.
  BATCHWELL_CACHE_DIR: /cache/${BATCHWELL_USER:-default}
  NUMBA_CACHE_DIR: /cache/${BATCHWELL_USER:-default}/numba

# Both keep their paths inside the containers, so the pipelines file needs no change.
x-data: &data
  type: bind
  source: ${BATCHWELL_DATA:-./docker/demo}
  target: /${BATCHWELL_DATA:-./docker/demo}
  read_only: true
  bind: {create_host_path: false}
x-file: &file ${BATCHWELL_PIPELINES:-${BATCHWELL_DATA:-./docker/demo}/pipelines.yaml}
# A mounted file stays as it was when an editor replaces it, so the default one comes with its folder.
x-pipelines: &pipelines
  type: bind
  source: ${BATCHWELL_PIPELINES:-/dev/null}
  target: /${BATCHWELL_PIPELINES:-run/no-pipelines-file}
  read_only: true
  bind: {create_host_path: false}

services:
  gateway:
    <<: *batchwell
    extends:
      file: docker/exposure.yml
      service: gateway${BATCHWELL_TOKEN:+-with-token}
    command: [serve, *file]
    environment:
      <<: *environment
      BATCHWELL_WORKERS: ${BATCHWELL_WORKERS:-}  # one for each core
      BATCHWELL_GATEWAYS: ${BATCHWELL_GATEWAYS:-1}
      BATCHWELL_BUDGET: ${BATCHWELL_BUDGET:-512MiB}
      BATCHWELL_TLS_CERT: ${BATCHWELL_TLS_CERT:+/run/tls/cert.pem}
      BATCHWELL_TLS_KEY: ${BATCHWELL_TLS_KEY:+/run/tls/key.pem}
    volumes:
      - *data
      - *pipelines
      - cache:/cache
      - type: bind
        source: ${BATCHWELL_TLS_CERT:-/dev/null}
        target: /run/tls/cert.pem
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${BATCHWELL_TLS_KEY:-/dev/null}
        target: /run/tls/key.pem
        read_only: true
        bind: {create_host_path: false}

  worker:
    <<: *batchwell
    command: [worker, *file]
    environment:
      <<: *environment
      # Not one a core, or each of 8 containers would start processes for the whole machine.
      BATCHWELL_WORKERS: ${BATCHWELL_WORKERS:-1}
      BATCHWELL_PROBE_PORT: "8080"
    volumes:
      - *data
      - *pipelines
      - cache:/cache
    deploy:
      replicas: 0  # the gateway has its own workers

  redis:
    <<: *container
    image: redis:7.4-alpine
    command:
      - redis-server
      - --save
      - ""
      - --appendonly
      - "no"
      - --maxmemory
      - ${BATCHWELL_REDIS_MEMORY:-1536mb}
      - --maxmemory-policy
      - noeviction
      - --protected-mode  # only the gateway and the workers are on its network
      - "no"
    user: redis
    read_only: true
    tmpfs: [/data]
    networks: [broker]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 3s
      timeout: 3s

  prometheus:
    <<: *container
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/batchwell.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=2GB
    # Prometheus reads neither, but a change to them makes Compose replace the container.
    environment:
      BATCHWELL_TOKEN: ${BATCHWELL_TOKEN:-}
      BATCHWELL_TLS_CERT: ${BATCHWELL_TLS_CERT:-}
    configs:
      - {source: prometheus, target: /etc/prometheus/batchwell.yml}
    volumes: ["metrics:/prometheus"]
    # It asks for no token, so it stays on loopback.
    ports: ["127.0.0.1:${BATCHWELL_PROMETHEUS_PORT:-9090}:9090"]
    healthcheck:
      test: [CMD, promtool, query, instant, "http://127.0.0.1:9090", up]
      interval: 10s
      timeout: 5s

configs:
  prometheus:
    content: |
      scrape_configs:
        - job_name: batchwell
          scrape_interval: 5s
          scheme: http${BATCHWELL_TLS_CERT:+s}
          # The certificate names the gateway as trainers see it, not as this network does.
          tls_config: {insecure_skip_verify: true}
          static_configs:
            - targets: ["gateway:8080"]
          authorization:
            credentials: |-
              ${BATCHWELL_TOKEN:-none}

networks:
  broker:
    internal: true

volumes:
  cache:
  metrics:
