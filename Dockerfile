# The defaults make the GPU image. `./build_and_push.sh --cpu` makes the one for Serverless
# Inference, and `--torchserve` the target of that name. Layers run from the rarest change to the
# commonest.
#
# CUDA 12.8 has kernels for Volta and Blackwell alike. g4dn, g5 and p4d instances start with driver
# 470 unless asked for another, and this base carries cuda-compat-12-8, with which CUDA 12 runs on
# that driver. CUDA 13 wants driver 580. docs/reference/image.md has the table.
ARG BASE_IMAGE=nvidia/cuda:12.8.1-base-ubuntu24.04
FROM ${BASE_IMAGE} AS common

# The compiler is for torch.compile, and with git for a model's requirements.txt; ffmpeg is for
# audio pipelines. The archives keep only the newest version of each package, so a pin here
# would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates ffmpeg g++ git python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# The last torch whose usual build is for CUDA 12, and the first without CVE-2026-24747, by which a
# checkpoint can corrupt memory despite weights_only=True. For another build, give its index.
ARG TORCH_PACKAGES="torch==2.10.0 torchvision==0.25.0"
ARG TORCH_INDEX_URL=""
# hadolint ignore=DL3013,SC2086
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url $TORCH_INDEX_URL} $TORCH_PACKAGES

# Stoker is installed as editable while its packages are still empty, so that a change to the code
# needs neither pip nor the network. Whichever torch came above stays. Handlers import the Python
# modules of TorchServe and Multi Model Server, but their Java servers never run.
WORKDIR /opt/stoker
COPY pyproject.toml constraints.txt ./
COPY image/requirements.txt image/constraints.txt image/
COPY container/stoker/__init__.py container/stoker/
ARG EXTRAS=gcs,grpc,mms,sagemaker,torchserve,transformers
RUN mkdir -p handler/stoker_handler infra/stoker_aws \
    && touch README.md handler/stoker_handler/__init__.py infra/stoker_aws/__init__.py \
    && pip freeze > /tmp/installed.txt \
    && sed -i '/^torch==/d' constraints.txt \
    && grep -E '^torch(vision|audio)?==' /tmp/installed.txt >> constraints.txt \
    && pip install --no-cache-dir --constraint constraints.txt --constraint image/constraints.txt \
        --requirement image/requirements.txt --editable ".[$EXTRAS]" \
    && find /opt/venv -name model-server.jar -delete \
    && rm /tmp/installed.txt

# `huggingface` adds the packages of AWS's last Hugging Face image. Its toolkit's own requirements
# would bring in speech libraries and an old numpy.
ARG DIALECT=auto
COPY image/huggingface.txt image/
RUN if [ "$DIALECT" = huggingface ]; then \
        grep -E '^(torch(vision|audio)?|numpy|pillow)==' constraints.txt > /tmp/kept.txt \
        && pip install --no-cache-dir --constraint /tmp/kept.txt --requirement image/huggingface.txt \
        && pip install --no-cache-dir --no-deps sagemaker-huggingface-inference-toolkit==2.6.0 \
        && rm /tmp/kept.txt; \
    fi
ENV STOKER_DIALECT=$DIALECT

COPY image/entrypoint.sh /usr/local/bin/stoker-entrypoint
COPY container container
COPY handler handler
COPY infra infra
# A read-only root could not keep bytecode, and the checkout's umask must not shut out other users.
RUN python -m compileall -q . \
    && chmod -R a+rX . \
    && chmod 755 /usr/local/bin/stoker-entrypoint \
    && stoker --help > /dev/null
LABEL org.opencontainers.image.title=stoker
ENV LANG=C.UTF-8

# Stands in for pytorch/torchserve, as a base for other Dockerfiles too. Those run pip as its user,
# for which it is enough to own the folders: a new owner for the files would store them all again.
# Ubuntu has a user 1000 already, and Multi Model Server's archiver has the modules' names.
FROM common AS torchserve
COPY image/torchserve image/torchserve
RUN pip uninstall --yes model-archiver multi-model-server \
    && pip install --no-cache-dir --no-deps torch-model-archiver==0.12.0 \
    && if id 1000; then userdel --remove "$(id -un 1000)"; fi \
    && useradd --create-home --uid 1000 model-server \
    && mkdir /home/model-server/model-store /home/model-server/tmp \
    && install -m 644 image/torchserve/config.properties /home/model-server \
    && install image/torchserve/entrypoint.sh /usr/local/bin/dockerd-entrypoint.sh \
    && install image/torchserve/torchserve.sh /opt/venv/bin/torchserve \
    && install image/torchserve/supervise /usr/local/bin/stoker-supervise \
    && chmod -R a+rX /home/model-server \
    && chown -R model-server: /home/model-server \
    && find /opt/venv -type d -exec chown model-server: {} + \
    && ln -s /opt/venv /home/venv
# A number, since Kubernetes cannot tell from a name that it is not root.
USER 1000
ENV TEMP=/home/model-server/tmp
WORKDIR /home/model-server
EXPOSE 8080 8081 8082 7070
ENTRYPOINT ["/usr/local/bin/dockerd-entrypoint.sh"]
CMD ["serve"]

# The default, since it is the last.
FROM common AS stoker
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true \
      com.amazonaws.sagemaker.capabilities.multi-models=true
ENV STOKER_HOST=0.0.0.0
WORKDIR /
EXPOSE 8080
# SageMaker ignores this and calls /ping itself. The start period is load_timeout_s.
HEALTHCHECK --interval=10s --timeout=5s --start-period=900s --retries=3 CMD ["stoker", "status"]
ENTRYPOINT ["stoker-entrypoint"]
CMD ["serve"]
