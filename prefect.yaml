# Fournée last added to this file for bdc2b5bf, and keeps your edits.
# `fournee up` registers these. With a server of your own:
#   prefect work-pool create fournee --type process
#   prefect deploy --all
# Start one with
#   prefect deployment run fournee/demo --param overrides='["train.lr=1e-4"]'
name: fournee

# A worker finds the workspace at $FOURNEE_WORKSPACE, or else where these were registered.
build:
  - prefect.deployments.steps.set_working_directory: {id: workspace, directory: .}
pull:
  - fournee.flows.deployments.find_workspace: {registered: "{{ workspace.directory }}"}

deployments:
  - name: demo
    description: A few minutes of fine-tuning on a CPU.
    entrypoint: &flow fournee.flows.experiment.fournee
    work_pool: &pool {name: fournee}
    parameters: {experiment: demo}

  - name: large-batch
    description: SmolLM3-3B on French chats, 8,000 steps of 128.
    entrypoint: *flow
    work_pool: *pool
    parameters: {experiment: large-batch}

  - name: multi-pass
    description: SmolLM3-3B on French chats, 25,000 steps of 120.
    entrypoint: *flow
    work_pool: *pool
    parameters: {experiment: multi-pass}
    schedules:
      # Each night trains for a window and pauses; the last one finishes the pipeline.
      - slug: nightly
        cron: "0 22 * * *"
        timezone: UTC
        active: false
        parameters: {overrides: [window.hours=8]}

  - name: run
    description: Any experiment or preset, with --param experiment=NAME.
    entrypoint: *flow
    work_pool: *pool
