# PostgreSQL, the API and a CPU worker; `--profile gpu` adds a worker for the host's GPUs. See docs/deploying.md.
name: warmtune

x-settings: &settings
  WARMTUNE_DATABASE_URL: postgresql://warmtune@db:5432/warmtune
  # Apart from the URL, so that it may hold any character.
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}

x-warmtune: &warmtune
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    db: { condition: service_healthy }

x-worker: &worker
  <<: *warmtune
  environment:
    <<: *settings
    WARMTUNE_HEARTBEAT_FILE: /tmp/heartbeat
  volumes: ["cache:/data"]
  stop_grace_period: 150s # time to finish a job with the default budget
  healthcheck:
    test: ["CMD-SHELL", "find $$WARMTUNE_HEARTBEAT_FILE -mmin -1 | grep -q ."]
    interval: 30s
    start_period: 60s

services:
  db:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: warmtune
      POSTGRES_PASSWORD: *password
    volumes: ["history:/var/lib/postgresql/data"]
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "warmtune"]
      interval: 5s

  api:
    <<: *warmtune
    command: ["serve", "--host", "0.0.0.0", "--port", "8000", "--no-worker"]
    environment: *settings
    ports: ["${PUBLISH_AT:-127.0.0.1:8000}:8000"]

  cpu-worker:
    <<: *worker
    command: ["worker", "--device", "cpu"]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      args: { EXTRAS: cuda }
    command: ["worker", "--device", "cuda"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  history:
  cache:
