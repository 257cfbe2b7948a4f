"""Rewards molecules that are drug-like and close to a lead. Needs `fournee[molecules]`."""

from typing import Any

from rdkit import Chem, DataStructs, rdBase
from rdkit.Chem import QED, rdFingerprintGenerator

LEAD = "CC(C)Cc1ccc(C(C)C(=O)O)cc1"  # ibuprofen

rdBase.DisableLog("rdApp.*")  # many candidates are not molecules, and RDKit would explain each
_morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2)
_lead = _morgan.GetFingerprint(Chem.MolFromSmiles(LEAD))


def reward(answer: str, row: dict[str, Any]) -> tuple[float, str] | None:
    """QED plus Tanimoto similarity, with the canonical SMILES: one molecule has many spellings."""
    words = (row["prompt"] + answer).split()
    molecule = Chem.MolFromSmiles(words[0]) if len(words) == 1 else None
    if molecule is None:
        return None
    similarity = DataStructs.TanimotoSimilarity(_morgan.GetFingerprint(molecule), _lead)
    return QED.qed(molecule) + similarity, Chem.MolToSmiles(molecule)
