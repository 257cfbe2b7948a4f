# Fournée last added to this file for 8888ae35, and keeps your edits.
# The pipeline of every experiment: `dvc dag` draws it. Settings belong in params.yaml.
# No stage depends on that file. The settings stage writes one identity file for each later stage,
# holding only what can change that stage's result. Add stages of your own if you like.
vars:
  - launched.yaml
stages:
  settings:
    foreach: ${experiments}
    do:
      cmd: exec sh -c 'exec sh .dvc/stage.sh settings "\${DVC_STAGE##*@}"'
      outs:
        - .fournee/experiments/${key}/identity:
            cache: false
            persist: true
      always_changed: true
  origin:
    foreach: ${parents}
    do:
      cmd: exec sh -c 'exec sh .dvc/stage.sh origin "\${DVC_STAGE##*@}"'
      deps:
        - outputs/${item}/model
      outs:
        - .fournee/experiments/${key}/origin.json:
            cache: false
  download:
    foreach: ${experiments}
    do:
      cmd: exec sh .dvc/stage.sh download '${key}'
      deps:
        - .fournee/experiments/${key}/identity/download.json
      outs:
        - prepared/${key}/rows
        - .fournee/experiments/${key}/results/download.json:
            cache: false
  tokenizer:
    foreach: ${experiments}
    do:
      cmd: exec sh .dvc/stage.sh tokenizer '${key}'
      deps:
        - .fournee/experiments/${key}/identity/tokenizer.json
        - prepared/${key}/rows
      outs:
        - prepared/${key}/tokenizer
        - .fournee/experiments/${key}/results/tokenizer.json:
            cache: false
  tokenize:
    foreach: ${experiments}
    do:
      cmd: exec sh .dvc/stage.sh tokenize '${key}'
      deps:
        - .fournee/experiments/${key}/identity/tokenize.json
        - .fournee/experiments/${key}/origin.json
        - prepared/${key}/rows
        - prepared/${key}/tokenizer
      outs:
        - prepared/${key}/tokens
        - .fournee/experiments/${key}/results/tokenize.json:
            cache: false
  dry_run:
    foreach: ${experiments}
    do:
      cmd: exec sh .dvc/stage.sh dry_run '${key}'
      deps:
        - .fournee/experiments/${key}/identity/dry_run.json
        - .fournee/experiments/${key}/identity/train.json
        - .fournee/experiments/${key}/origin.json
        - prepared/${key}/tokens
      outs:
        - prepared/${key}/length.json
        - outputs/${key}/plan.json
        - .fournee/experiments/${key}/results/dry_run.json:
            cache: false
  train:
    foreach: ${experiments}
    do:
      cmd: exec sh .dvc/stage.sh train '${key}'
      deps:
        - .fournee/experiments/${key}/identity/train.json
        - .fournee/experiments/${key}/origin.json
        - prepared/${key}/tokens
        - prepared/${key}/length.json
      outs:
        - outputs/${key}/model
        - outputs/${key}/history.json
        - .fournee/experiments/${key}/results/train.json:
            cache: false
      metrics:
        - outputs/${key}/train.json
  evaluate:
    foreach: ${experiments}
    do:
      cmd: exec sh .dvc/stage.sh evaluate '${key}'
      deps:
        - .fournee/experiments/${key}/identity/evaluate.json
        - prepared/${key}/rows
        - prepared/${key}/tokens
        - outputs/${key}/model
      outs:
        - outputs/${key}/answers.json
        - outputs/${key}/mistakes.csv
        - outputs/${key}/suspects.csv
        - .fournee/experiments/${key}/results/evaluate.json:
            cache: false
      metrics:
        - outputs/${key}/metrics.json
  generate:
    foreach: ${experiments}
    do:
      cmd: exec sh .dvc/stage.sh generate '${key}'
      deps:
        - .fournee/experiments/${key}/identity/generate.json
        - prepared/${key}/rows
        - prepared/${key}/tokens
        - outputs/${key}/model
      outs:
        - outputs/${key}/generations.json
        - prepared/${key}/samples.jsonl
        - .fournee/experiments/${key}/results/generate.json:
            cache: false
  export:
    foreach: ${experiments}
    do:
      cmd: exec sh .dvc/stage.sh export '${key}'
      deps:
        - .fournee/experiments/${key}/identity/export.json
        - .fournee/experiments/${key}/identity/generate.json
        - prepared/${key}/rows
        - prepared/${key}/tokens
        - outputs/${key}/model
        - outputs/${key}/generations.json
      outs:
        - outputs/${key}/export
        - .fournee/experiments/${key}/results/export.json:
            cache: false
  report:
    foreach: ${experiments}
    do:
      cmd: exec sh .dvc/stage.sh report '${key}'
      deps:
        - .fournee/experiments/${key}/identity
        - prepared/${key}/tokens/summary.json
        - outputs/${key}/plan.json
        - outputs/${key}/train.json
        - outputs/${key}/history.json
        - outputs/${key}/metrics.json
        - outputs/${key}/answers.json
        - outputs/${key}/generations.json
        - outputs/${key}/export/checks.json
      outs:
        - outputs/${key}/report.html
        - outputs/${key}/verdict.json
        - .fournee/experiments/${key}/results/report.json:
            cache: false
      plots:
        - outputs/${key}/curves.csv:
            x: step
            y: loss
  push:
    foreach: ${experiments}
    do:
      cmd: exec sh .dvc/stage.sh push '${key}'
      deps:
        - .fournee/experiments/${key}/identity/push.json
        - outputs/${key}/model
        - outputs/${key}/metrics.json
        - outputs/${key}/generations.json
        - outputs/${key}/export
        - outputs/${key}/report.html
        - outputs/${key}/verdict.json
      outs:
        - outputs/${key}/push.json:
            cache: false
        - .fournee/experiments/${key}/results/push.json:
            cache: false
