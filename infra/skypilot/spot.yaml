# Trains on a spot machine. From a workspace whose experiment has `storage`, with a wheel of
# Fournée in dist/:
#   sky jobs launch spot.yaml --env EXPERIMENT=mine \
#       --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY --secret HF_TOKEN
#
# When the machine is taken away, SkyPilot finds another and runs this again, and the run goes on
# from the bucket. When the run ends, SkyPilot deletes the machine.

name: fournee

workdir: .

resources:
  accelerators: A100-80GB:1
  use_spot: true
  disk_size: 512
  autostop: {idle_minutes: 10, down: true}  # for `sky launch`; a managed job needs none

envs:
  EXPERIMENT: null
  DO_NOT_TRACK: "1"

secrets:
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null
  HF_TOKEN: null

setup: |
  uv venv --allow-existing --python 3.12 ~/fournee
  uv pip install --python ~/fournee dist/fournee-*.whl

# A save that a spot machine is given no time for is lost, so save by the clock.
run: |
  exec ~/fournee/bin/fournee run "$EXPERIMENT" --set "checkpoint.every=15 minutes"
