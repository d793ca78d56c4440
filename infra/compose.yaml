# A team's deployment; see docs/operations.md. No password has a default, and the ports are on loopback.
name: dpddm

x-dpddm: &dpddm
  build:
    context: ..
    dockerfile: infra/Dockerfile
    args:
      MODEL_REQUIREMENTS: ${MODEL_REQUIREMENTS:-}
  restart: unless-stopped

x-no-telemetry: &no-telemetry
  DO_NOT_TRACK: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""
  PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"

x-s3-credentials: &s3-credentials
  AWS_ACCESS_KEY_ID: dpddm
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set it in infra/.env}

x-s3-client: &s3-client
  <<: *s3-credentials
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://s3:8333

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: dpddm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 3s
      retries: 40

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -s3, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -s3.ip.bind=0.0.0.0, -master.telemetry=false]
    environment: *s3-credentials
    volumes:
      - s3:/data

  bucket:
    <<: *dpddm
    restart: on-failure
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "mlflow" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="mlflow")
    environment: *s3-client
    depends_on: [s3]

  mlflow:
    <<: *dpddm
    command:
      - mlflow
      - server
      - --app-name=basic-auth
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      # A proxy brings its own host name. A page that rebinds a name to this address still lacks the password.
      - --allowed-hosts=*
      - --cors-allowed-origins=${MLFLOW_URL:-http://127.0.0.1:5000}
      - --backend-store-uri=postgresql+psycopg://dpddm@postgres:5432/mlflow
      - --artifacts-destination=s3://mlflow
    environment:
      <<: [*no-telemetry, *s3-client]
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?set it in infra/.env}
      MLFLOW_AUTH_CONFIG_PATH: /etc/mlflow-auth.ini
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?set it in infra/.env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports:
      - 127.0.0.1:5000:5000
    volumes:
      - mlflow:/state
      - ./mlflow-auth.ini:/etc/mlflow-auth.ini:ro
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:5000/health')"]
      interval: 5s
      retries: 40
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_started}

  prefect:
    <<: *dpddm
    command: [prefect, server, start, --host=0.0.0.0, --port=4200]
    environment:
      <<: *no-telemetry
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      PREFECT_HOME: /state
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set it in infra/.env}
      # Leases kept in memory would be lost in a restart, and leave their monitors locked.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://dpddm@postgres:5432/prefect
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_UI_STATIC_DIRECTORY: /state/ui
    ports:
      - 127.0.0.1:4200:4200
    volumes:
      - prefect:/state
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 40
    depends_on:
      postgres: {condition: service_healthy}

  worker:
    <<: *dpddm
    working_dir: /project
    command: [sh, -c, "dpddm deploy --pool dpddm && exec prefect worker start --pool dpddm --limit 3"]
    # Secrets that the project's dpddm.toml names.
    env_file:
      - {path: worker.env, required: false}
    environment:
      <<: *no-telemetry
      DPDDM_MLFLOW_UI_URL: ${MLFLOW_URL:-http://127.0.0.1:5000}
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?set it in infra/.env}
      OMP_WAIT_POLICY: passive
      PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set it in infra/.env}
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_UI_URL: ${PREFECT_URL:-http://127.0.0.1:4200}
      # Someone who starts a run in the UI is waiting for it.
      PREFECT_WORKER_QUERY_SECONDS: "2"
    volumes:
      - ${DPDDM_PROJECT:?set it in infra/.env to the folder that holds dpddm.toml}:/project
    depends_on:
      mlflow: {condition: service_healthy}
      prefect: {condition: service_healthy}

volumes:
  mlflow:
  postgres:
  prefect:
  s3:
