# One image for the Flex Template's launcher and for the workers. From the repository's root:
#   docker build --file dataflow/Dockerfile .
# Workers need the Python version that submits the job. For preprocess, add:
#   --build-arg PYTHON_VERSION=3.13 --build-arg EXTRAS=gcp,tensorflow
ARG PYTHON_VERSION=3.14
FROM gcr.io/dataflow-templates-base/python314-template-launcher-base AS launcher

FROM apache/beam_python${PYTHON_VERSION}_sdk:2.79.0
ARG EXTRAS=gcp,aws,formats
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher
COPY pyproject.toml setup.py README.md LICENSE /tmp/source/
COPY shardmill /tmp/source/shardmill
COPY beam_pipelines /tmp/source/beam_pipelines
COPY transforms /tmp/source/transforms
# Beam stays at the version of the image's own boot program.
RUN pip install --no-cache-dir "/tmp/source[${EXTRAS}]" apache-beam==2.79.0 && rm -r /tmp/source
COPY dataflow/launcher.py /template/launcher.py
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/launcher.py
# The entry point stays the workers'. Dataflow starts the launcher by its path.
