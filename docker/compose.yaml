# PARTITA_TOKEN=$(openssl rand -hex 16) docker compose -f docker/compose.yaml up --build
name: partita

services:
  partita:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    image: partita
    environment:
      PARTITA_TOKEN: ${PARTITA_TOKEN:?Set PARTITA_TOKEN to a secret}
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - data:/data
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    # Longer than --drain-timeout.
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  data:
