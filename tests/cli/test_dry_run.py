import pytest

DRY = ("--dry-run", "--format=json")


def test_the_expected_cost_and_the_ceiling_in_each_unit(serve, audit):
    url = serve()
    plan = audit(url, *DRY, "--price=2,10").json
    usual, most, prompts = plan["expected"], plan["ceiling"], plan["cost"]["prompt_tokens"]
    assert all(0 < usual[unit] < most[unit] for unit in ("requests", "tokens", "minutes", "money"))
    money = (2 * prompts + 10 * (usual["tokens"] - prompts)) / 1e6
    assert usual["money"] == pytest.approx(money, abs=1e-4)
    assert most["money"] == pytest.approx(10 * most["tokens"] / 1e6, abs=1e-4)
    assert "Money" in audit(url, "--dry-run", "--price=2").out
    assert "Money" not in audit(url, "--dry-run").out
    assert audit(url, *DRY, "--budget=5000").json["ceiling"]["tokens"] == 5000


@pytest.mark.parametrize("price", ["", "$2", "-1", "nan", "1,2,3"])
def test_a_price_that_is_no_price(serve, audit, price):
    result = audit(serve(), *DRY, f"--price={price}")
    assert (result.status, result.out) == (2, "")
    assert "--price" in result.err
