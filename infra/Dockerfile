# Fournée for NVIDIA GPUs. From the checkout:  docker build -f infra/Dockerfile -t fournee .

# torch's wheels bring their own CUDA libraries, so the small base image is enough.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04

# torch.compile builds its launchers with the C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ git python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 DO_NOT_TRACK=1 HF_HOME=/workspace/.cache/huggingface

# torch is most of the image, and changes less often than the source.
COPY constraints.txt /tmp/constraints.txt
RUN python3 -m venv /opt/venv && pip install -c /tmp/constraints.txt torch
COPY . /tmp/fournee
ARG EXTRAS=quantize,harness,molecules,serve,wandb
RUN pip install -c /tmp/constraints.txt "/tmp/fournee[$EXTRAS]" && rm -rf /tmp/fournee

RUN install -d -o 1000 -g 1000 /workspace /run/fournee-gpus
ENV FOURNEE_GPU_LOCKS=/run/fournee-gpus FOURNEE_WORKSPACE=/workspace
USER 1000:1000
WORKDIR /workspace

# It passes a stop on, and keeps the container alive until the last save has ended.
COPY infra/entrypoint.py /opt/entrypoint.py
ENTRYPOINT ["python", "/opt/entrypoint.py"]
CMD ["fournee", "--help"]
