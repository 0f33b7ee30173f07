FROM python:3.14-slim AS build
COPY . /source
RUN python -m venv /opt/shotcaller \
    && /opt/shotcaller/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.14-slim
COPY --from=build /opt/shotcaller /opt/shotcaller
RUN useradd --no-log-init --uid 10001 --home-dir /data --create-home shotcaller
USER 10001
WORKDIR /data
VOLUME /data
# The server refuses to listen on 0.0.0.0 unless API keys are configured.
ENV PATH=/opt/shotcaller/bin:$PATH SHOTCALLER_SERVER__HOST=0.0.0.0
EXPOSE 8400
HEALTHCHECK --start-period=20s CMD ["python", "-c", "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', 8400); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["shotcaller"]
CMD ["serve"]
