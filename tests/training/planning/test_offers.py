import pytest

from fournee.training.errors import UserError
from fournee.training.planning.data_size import DataSize
from fournee.training.planning.formatting import comparison_table
from fournee.training.planning.offers import Offer
from fournee.training.planning.paper import Rental, plan_on_paper
from tests.training.planning.profiles import experiment
from tests.training.planning.shapes import SMOLLM3, shape


def plan_for(card, gpus=1):
    settings, offer = experiment(train={"steps": 1000, "batch_size": 128}), Offer.parse(card)
    data = DataSize.of_rows(settings.data, 100_000, 513, is_text=False, origin="As stated.")
    rental = Rental(offer.gpu, gpus, price=offer.price)
    return plan_on_paper(settings, shape(**SMOLLM3), data, rental)


def test_an_unlisted_card_goes_by_its_figures_and_its_price_is_for_each_card():
    known, twice = plan_for("h200", 2), plan_for("new, memory=141GB, tflops=1978, price=$3", 2)
    assert twice.training_seconds == pytest.approx(known.training_seconds / 2)
    assert twice.dollars == pytest.approx(6 * twice.seconds / 3600)


def test_cards_are_listed_by_cost_with_those_that_do_not_fit_last():
    cards = ["l4,price=0.1", "a100-80gb,price=2", "b200", "h100,price=3"]
    _, *rows = comparison_table({card: plan_for(card) for card in cards})
    assert [row[0] for row in rows] == [cards[3], cards[1], cards[2], cards[0]]
    assert (rows[2][2], rows[3][1]) == ("no price", "does not fit")


@pytest.mark.parametrize(
    ("card", "said"),
    [
        ("mi300x,memory=192", "not a known GPU.*give its specs"),
        ("h100,prise=2", "Did you mean price"),
        ("h100,price=2,5", "'5' is not a GPU spec"),
        ("h100,price=nan", "price must be a number above 0"),
    ],
)
def test_a_card_that_cannot_be_read_is_refused_with_an_example(card, said):
    with pytest.raises(UserError, match=said):
        Offer.parse(card)
