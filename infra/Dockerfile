# One image for the worker and both servers. Build it from the repository's root; compose.yaml does.
FROM python:3.14-slim

# Add your model's own libraries here, such as "lightgbm".
ARG MODEL_REQUIREMENTS=""

RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md infra/constraints.txt /source/
COPY dpddm /source/dpddm
COPY flows /source/flows
COPY tasks /source/tasks
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[postgres,s3,server]" $MODEL_REQUIREMENTS

RUN useradd --create-home dpddm && install -d -o dpddm /state /project
USER dpddm
WORKDIR /state
