# The context is the one that synthesis assembles: this folder, the server's packages, build.json
# and inputs/. Docker Hub limits how often CodeBuild may pull, so nothing here comes from it.
ARG BASE=public.ecr.aws/docker/library/python:3.11-slim-bookworm

FROM ${BASE} AS libraries
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
COPY container/requirements.txt /build/container/
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-deps --only-binary :all: -r /build/container/requirements.txt

# The downloaded weights and the Hub token never leave this stage.
FROM libraries AS prepared
# cpu or cuda. Left empty, it follows the instance type.
ARG TORCH_BUILD=
# A mirror of the index that has the CPU build.
ARG TORCH_CPU_INDEX=
ENV PYTHONPATH=/opt/app
COPY sagetext /opt/app/sagetext
COPY container/check_offline.py /opt/app/
# This comes before the model, so that a builder's cache keeps it when only the model changes.
RUN /opt/venv/bin/python -m compileall -q /opt/app \
    && /opt/venv/bin/python -c "from sagetext.engine.kernels import library; library.compile_all()"
COPY . /build
RUN --mount=type=secret,id=hub_token /opt/venv/bin/python /build/container/bake.py \
    && rm -rf /root/.cache

FROM ${BASE}
COPY --from=prepared /opt/venv /opt/venv
COPY --from=prepared /opt/model /opt/model
COPY --from=prepared /opt/app /opt/app
# On a GPU, torch would compile some kernels on first use, and the image has no compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1 \
    PATH=/opt/venv/bin:$PATH \
    PYTHONPATH=/opt/app \
    PYTHONUNBUFFERED=1 \
    HOME=/tmp \
    HF_HUB_OFFLINE=1 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    SAGETEXT_MODEL=/opt/model

# A model that cannot answer fails here, before an instance bills. A serverless endpoint may not
# run as root.
USER nobody
RUN python /opt/app/check_offline.py && find /tmp -mindepth 1 -user nobody -delete
USER root

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
# SageMaker passes `serve`, and sends SIGTERM to this very process.
ENTRYPOINT ["/opt/venv/bin/python", "-m", "sagetext.server"]
CMD ["serve"]
