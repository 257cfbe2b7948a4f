# Trains on a spot machine. From a workspace with Fournée's wheel and constraints.txt in dist/:
#   sky jobs launch spot.yaml --env EXPERIMENT=mine --env STORAGE=s3://my-bucket/fournee \
#       --env WHEEL="$(ls dist/fournee-*.whl)" \
#       --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY --secret HF_TOKEN
#
# When the machine is taken away, SkyPilot finds another and runs this again, and the run goes on
# from the bucket. However the job ends, SkyPilot deletes the machine.

name: fournee

workdir: .

# SkyPilot leaves what git ignores out of a folder, but sends every file that is named here.
file_mounts:
  ~/install/${WHEEL}: ${WHEEL}
  ~/install/constraints.txt: dist/constraints.txt

resources:
  accelerators: A100-80GB:1
  use_spot: true
  disk_size: 512
  autostop: {idle_minutes: 10, down: true}  # for `sky launch`; a managed job needs none
  job_recovery:
    # An outage and a stop. A failed gate, a mistake or the cap would only end the same way again.
    # SkyPilot sets no limit to these restarts: `sky jobs cancel` ends them.
    recover_on_exit_codes: [75, 130]

envs:
  EXPERIMENT: null
  STORAGE: null
  WHEEL: null
  EXTRAS: quantize,harness,molecules,serve,wandb
  DO_NOT_TRACK: "1"

secrets:
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null
  HF_TOKEN: null

setup: |
  uv venv --allow-existing --python 3.12 ~/fournee
  uv pip install --python ~/fournee --torch-backend auto \
      -c ~/install/constraints.txt "$HOME/install/${WHEEL}[$EXTRAS]"

# A save that a spot machine is given no time for is lost, so save by the clock.
# After exit code 74 this machine has work that the bucket lacks, so the job must not end.
run: |
  trap : TERM  # outlive a stop, to pass on its exit code
  unstored=no
  until ~/fournee/bin/fournee run "$EXPERIMENT" --set "storage=$STORAGE" \
      --set "checkpoint.every=15 minutes"; do
    status=$?
    case "$status $unstored" in
      "74 "* | "75 yes") unstored=yes; sleep 600 ;;
      *) exit "$status" ;;
    esac
  done
