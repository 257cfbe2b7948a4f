import pytest

from fournee.training import FourneeError
from fournee.training.models.families import refuse_unknown_family


def test_transformers_still_keeps_its_list_of_families_where_we_read_it():
    refuse_unknown_family("llama")
    with pytest.raises(FourneeError, match="Did you mean llama"):
        refuse_unknown_family("lama")
