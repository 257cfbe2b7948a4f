# Written by Fournée, and read by dvc.yaml. Commit it with dvc.lock.
#   launched  presets and overrides that were run; `fournee remove NAME` forgets one
#   parents   the experiments that start from another's export
#   pins      Hub commits as of their first use; delete a line to move on to the newest
format: 1
launched: {}
parents: {}
pins: {}
experiments: {}
