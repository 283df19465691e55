# The gateway in docker-compose.yml extends one of these, chosen by whether BATCHWELL_TOKEN is set.
# No variable can therefore combine anonymous access with an address beyond loopback.
services:
  gateway:
    environment:
      BATCHWELL_ALLOW_ANONYMOUS: "true"
      BATCHWELL_ALLOW_HOSTS: ${BATCHWELL_ALLOW_HOSTS:-}
    ports:
      - 127.0.0.1:${BATCHWELL_GRPC_PORT:-50051}:50051
      - 127.0.0.1:${BATCHWELL_HTTP_PORT:-8080}:8080

  gateway-with-token:
    environment:
      BATCHWELL_TOKEN: ${BATCHWELL_TOKEN:-}
    ports:
      - ${BATCHWELL_HOST:-0.0.0.0}:${BATCHWELL_GRPC_PORT:-50051}:50051
      - ${BATCHWELL_HOST:-0.0.0.0}:${BATCHWELL_HTTP_PORT:-8080}:8080
