# One image for the API and the workers. For a GPU worker, build it with EXTRAS=cuda: the host's driver is then enough.
FROM python:3.12-slim

# g++ links each winner into a library; curl is for the health check.
RUN apt-get update && apt-get install -y --no-install-recommends g++ curl && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=""
RUN --mount=type=bind,target=/src pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}"

RUN useradd --create-home --uid 10001 warmtune && install -d -o warmtune /data
USER 10001
WORKDIR /data
VOLUME /data
ENV WARMTUNE_HOME=/data WARMTUNE_LOG_FORMAT=json

EXPOSE 8000
HEALTHCHECK --interval=15s --start-period=30s CMD ["curl", "-fsS", "http://127.0.0.1:8000/healthz"]
ENTRYPOINT ["warmtune"]
CMD ["serve", "--host", "0.0.0.0"]
