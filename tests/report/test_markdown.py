import pytest
from markdown_it import MarkdownIt

from kvfence.report import markdown
from kvfence.text import printable
from tests.report.pages import HOSTILE, filled_with, finding, run


def parsed(runs):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown.page(runs))
    return [token for block in blocks for token in block.children or [block]]


def markup(runs):
    return [token.type for token in parsed(runs) if token.type != "text"]


@pytest.mark.parametrize(
    "text", [HOSTILE, "1. one", "2) two", "- item", "    code", "===", "> quote", "~~~", "a\\"]
)
def test_hostile_text_stays_text(text):
    assert markup(filled_with(text)) == markup(filled_with("harmless"))
    assert printable(text).strip() in [token.content for token in parsed(filled_with(text))]


def test_an_address_is_not_left_for_github_to_link():
    page = markdown.page(filled_with("https://a.test www.a.test"))
    assert r"https\://a.test www\.a.test" in page


def test_it_has_the_verdict_the_trace_the_controls_and_the_gaps():
    trace = [{"text": "Decode reserves."}, {"text": "Decode frees.", "faulty": True}]
    failure = finding(id="protocol-search", remedy="Hold the pages.", evidence={"trace": trace})
    page = markdown.page([run(failure, command="verify")])
    assert page.startswith("# kvfence report: 1 test failed\n")
    assert (
        "- Fix: Hold the pages.\n\n1. Decode reserves.\n2. **Faulty step.** Decode frees." in page
    )
    assert "| no evidence |" in page
    assert "- kvfence audit: Not run" in page


def test_a_model_alone_is_not_shown_as_a_clean_deployment():
    model = run(finding("pass", id="protocol-proof"), command="verify")
    assert "No deployment was tested" in markdown.page([model]).splitlines()[0]
    assert "No deployment was tested" not in markdown.page([model, run(finding("pass"))])


@pytest.mark.parametrize("salted", [True, False])
def test_salts_that_the_tester_set_are_among_the_gaps(salted):
    page = markdown.page([run(finding("pass"), salted=salted)])
    assert ("- Who sets the cache salt: The tester set" in page) is salted


def test_a_control_is_partial_while_one_of_its_tests_has_no_result():
    page = markdown.page([run(finding("pass", id="engine-advisory"), command="check")])
    assert "Vulnerability Identification | partial |" in page
    assert "External Library Vulnerabilities | pass |" in page
