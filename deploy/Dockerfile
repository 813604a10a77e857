# Build from the repository's root: docker build -f deploy/Dockerfile .
ARG SGLANG=0.5.23
FROM lmsysorg/sglang:v${SGLANG}

COPY pyproject.toml README.md LICENSE /tmp/unified-cache/
COPY unified_cache /tmp/unified-cache/unified_cache
# SGLang brings every dependency. Resolving them again could replace the image's own builds.
RUN python3 -m pip install --no-deps --no-cache-dir --break-system-packages /tmp/unified-cache \
    && rm -r /tmp/unified-cache \
    && unified-cache --version
