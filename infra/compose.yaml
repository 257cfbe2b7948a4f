# A Prefect server on PostgreSQL, a GPU worker and MinIO, on one machine. See docs/deployment.md.
# The passwords have no defaults, and the ports are open to this machine only.

name: fournee

x-prefect-image: &prefect-image prefecthq/prefect:3.9.8-python3.12

x-quiet: &quiet
  DO_NOT_TRACK: "1"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      retries: 30

  prefect:
    image: *prefect-image
    restart: unless-stopped
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      <<: *quiet
      # In parts, since a password in a URL would need escaping.
      PREFECT_SERVER_DATABASE_DRIVER: postgresql+asyncpg
      PREFECT_SERVER_DATABASE_HOST: postgres
      PREFECT_SERVER_DATABASE_USER: prefect
      PREFECT_SERVER_DATABASE_NAME: prefect
      PREFECT_SERVER_DATABASE_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      PREFECT_SERVER_API_AUTH_STRING: fournee:${PREFECT_PASSWORD:?set it in infra/.env}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_UI_API_URL: http://127.0.0.1:4200/api
    ports:
      - 127.0.0.1:4200:4200
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:4200/api/health")
      interval: 5s
      retries: 30

  minio:
    # MinIO has left Docker Hub, and makes no new releases. Any S3 server can take its place.
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    restart: unless-stopped
    # A folder in the data directory is a bucket.
    entrypoint: [sh, -c, mkdir -p /data/fournee && exec minio server /data --console-address :9001]
    environment:
      MINIO_ROOT_USER: fournee
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?set it in infra/.env}
      MINIO_UPDATE: "off"
      MINIO_CALLHOME_ENABLE: "off"
    ports:
      - 127.0.0.1:9000:9000
      - 127.0.0.1:9001:9001
    volumes:
      - minio:/data

  worker:
    build: {context: .., dockerfile: infra/Dockerfile}
    image: fournee
    restart: unless-stopped
    command:
      - sh
      - -ec
      - |
        test -f dvc.yaml || fournee init
        exec fournee up
    environment:
      <<: *quiet
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: fournee:${PREFECT_PASSWORD:?set it in infra/.env}
      AWS_ENDPOINT_URL: http://minio:9000
      AWS_ACCESS_KEY_ID: fournee
      AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?set it in infra/.env}
      AWS_DEFAULT_REGION: us-east-1
      HF_TOKEN:  # passed on if it is set
    volumes:
      - ${WORKSPACE:-workspace}:/workspace
    shm_size: 8gb  # NCCL's ranks talk through shared memory
    stop_grace_period: 5m  # time for the last save
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    depends_on:
      prefect: {condition: service_healthy}
      minio: {condition: service_started}

volumes:
  postgres:
  minio:
  workspace:
