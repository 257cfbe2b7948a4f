# ChemLactica's fine-tuning, with NEFTune. Set data.source, and model.name if you have an export.
model: {name: yerevann/chemlactica-125m}
data:
  source: molecules.csv
  format: "[START_SMILES]{smiles}[END_SMILES]"
  size: {rows: 100000000, tokens_per_row: 50}  # a guess, for plans on paper
  separator: "</s>"
  max_length: 2048
train: {passes: 1, lr: 1e-4, warmup: 0, neftune: 10}
