# From the root of a clone: docker build -f examples/sidecar/Dockerfile -t asyncrunner .
FROM python:3.13 AS build
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE /source/
COPY _scan /source/_scan
COPY asyncrunner /source/asyncrunner
# The second command fails if the native scanner was not built.
RUN python -m venv /opt/asyncrunner \
    && /opt/asyncrunner/bin/pip install --no-cache-dir /source \
    && /opt/asyncrunner/bin/python -I -c "import asyncrunner._scan"

FROM python:3.13-slim
COPY --from=build /opt/asyncrunner /opt/asyncrunner
RUN useradd --uid 1000 --create-home asyncrunner && install -d -o asyncrunner -m 700 /state
ENV PATH=/opt/asyncrunner/bin:$PATH
USER 1000
WORKDIR /home/asyncrunner
VOLUME /state
ENTRYPOINT ["asyncrunner"]
CMD ["serve", "--state", "/state"]
