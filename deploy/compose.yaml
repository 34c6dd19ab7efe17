# One server with an embedded store. It serves the example unless MODELS names another folder.
name: varhouse

services:
  varhouse:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: predict
    image: varhouse:predict
    environment:
      MODEL_NAME: ${MODEL_NAME:-model}
      VARHOUSE_ADMIN_TOKEN: ${VARHOUSE_ADMIN_TOKEN:-}
      VARHOUSE_WRITE_TOKEN: ${VARHOUSE_WRITE_TOKEN:-}
      VARHOUSE_READ_TOKEN: ${VARHOUSE_READ_TOKEN:-}
    ports:
      - 127.0.0.1:8500:8500 # gRPC
      - 127.0.0.1:8501:8501
    volumes:
      - data:/data
      - ${MODELS:-../examples/recommender}:/models:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  data:
