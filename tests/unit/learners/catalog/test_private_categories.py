import pytest

from trailcast.learners.catalog.private_categories import PrivateCategories

RESIDENCES = (
    "Community and Government > Residential Building > Home (private)",
    "Residential Building",
    "Residential Building (Apartment / Condo)",
    "Apartment or Condo",
    "Condo",
    "detached",
    "building=apartments",
    "building=terrace",
    "semidetached_house",
    "apartment_complex",
    "SingleFamilyResidence",
    "4bf58dd8d48988d103941735",
    "12123",
    " hOME ",
    "My parents' house",
    "Zuhause",
    "Résidence",
    "Casa (privada)",
    "Жилой дом",
    "自宅",
    "自宅（プライベート）",  # noqa: RUF001
    "집",
    "منزل",
    "घर",
)
BUSINESSES = (
    "Steakhouse",
    "Steak House",
    "Home Goods Store",
    "home_goods_store",
    "Furniture / Home Store",
    "Home & Garden",
    "The Home Depot",
    "Funeral Home",
    "Ramen / Noodle House",
    "Opera House",
    "Courthouse",
    "Retail > Home",
    "shop=houseware",
    "Apartment Rental Agency",
    "Brauhaus",
    "Casa de cambio",
    "EV Charging Station",
    "Building",
    "Terrace",
    "家具店",
    "",
    "()",
)


@pytest.mark.parametrize("name", RESIDENCES)
def test_residence_is_private(name):
    assert PrivateCategories().has_private_name(["Café", name])


@pytest.mark.parametrize("name", BUSINESSES)
def test_business_is_not_private(name):
    assert not PrivateCategories().has_private_name([name])


def test_additional_names_extend_the_defaults():
    categories = PrivateCategories(["Women's Shelter", "Pharmacy", "A, B", ""])
    names = ("women's shelter", "Retail > Pharmacy", "a, b", "Home", "Shelter", "")
    assert [categories.is_private_name(name) for name in names] == [True, True, True, True, False, False]
