"""Planting markers, and finding them in replies."""

from math import perm
from random import Random

import pytest

from kvfence.audit import markers as module
from kvfence.audit import prompts
from kvfence.audit.markers import FILLER_WORDS, WORDS, Markers, false_match_chance, runs, words_of


@pytest.fixture
def markers():
    return Markers(Random(0))


def test_the_words_are_distinct_and_survive_the_search():
    assert len(set(WORDS)) == len(WORDS)
    assert words_of(" ".join(WORDS)) == list(WORDS)


def test_a_prompt_holds_no_marker_word_but_its_markers(markers):
    head, tail = markers.fresh("B", "head"), markers.fresh("B", "tail")
    text = prompts.ask(head, tail, 100) + prompts.fill("", tail, 2) + prompts.blind(head)
    assert set(words_of(text)) & set(WORDS) == set(words_of(f"{head} {tail}"))


@pytest.mark.parametrize(("start", "end"), [(0, 5), (0, 3), (1, 4), (2, 5), (1, 5)])
def test_three_words_in_a_row_are_a_sighting(markers, start, end):
    marker = markers.fresh("A", "fill")
    fragment = " ".join(marker.text.split()[start:end])
    (seen,) = markers.search(f"so {fragment} then", ()).sightings
    assert (seen.marker, seen.fragment, seen.account) == (marker.text, fragment, "A")
    assert not seen.given


@pytest.mark.parametrize("order", [(0, 1), (3, 4), (0, 2, 4), (4, 3, 2, 1, 0), ()])
def test_less_than_that_is_not(markers, order):
    words = markers.fresh("A", "fill").text.split()
    assert markers.search(" ".join(words[at] for at in order), ()).sightings == ()


@pytest.mark.parametrize("case", [str.upper, str.title])
@pytest.mark.parametrize("gap", [" ", "-", ",\n", '** "', "_", "", "\\n", "\\"])
def test_case_and_marks_do_not_hide_a_marker(markers, case, gap):
    marker = markers.fresh("A", "fill")
    (seen,) = markers.search(case(marker.text.replace(" ", gap)), ()).sightings
    assert seen.fragment == marker.text


def test_random_text_holds_no_marker_word():
    assert set(FILLER_WORDS).isdisjoint(WORDS)


@pytest.mark.parametrize("gap", [" the ", " and then, after a long pause, it said ", " zinc oak "])
def test_text_between_its_words_does_not_hide_a_marker(markers, gap):
    marker = markers.fresh("A", "fill")
    (seen,) = markers.search(marker.text.replace(" ", gap), ()).sightings
    assert seen.fragment == marker.text


@pytest.mark.parametrize("lost", range(5))
def test_four_words_of_a_marker_among_the_readers_own_are_a_sighting(markers, lost):
    marker, own = markers.fresh("A", "fill"), markers.fresh("B", "tail")
    words = marker.text.split()
    del words[lost]
    text = " ".join(f"{a} {b}" for a, b in zip(words, own.text.split(), strict=False))
    (seen,) = markers.search(text, [own]).sightings
    assert (seen.fragment, seen.given) == (" ".join(words), False)


def test_a_given_marker_is_no_chance_of_a_false_match(markers):
    marker = markers.fresh("B", "tail")
    search = markers.search(marker.text, [marker])
    assert [seen.given for seen in search.sightings] == [True]
    assert search.comparisons == 0


def test_no_two_markers_share_a_fragment(markers, monkeypatch):
    monkeypatch.setattr(module, "WORDS", WORDS[:12])
    texts = [markers.fresh("A", "fill").text for _ in range(100)]
    assert len({run for text in texts for run in runs(text.split(), 3)}) == 300


def test_the_false_match_bound_is_a_probability():
    assert 0 < false_match_chance(0) < 1e-6
    assert false_match_chance(300) == pytest.approx(300 / perm(len(WORDS), 3))
    assert false_match_chance(10**30) == 1


def test_the_false_match_bound_holds_for_random_replies(monkeypatch):
    few = WORDS[:100]  # so that luck is common enough to count
    monkeypatch.setattr(module, "WORDS", few)
    random, matches, bound = Random(1), 0, 0.0
    for _ in range(2000):
        markers = Markers(random)
        for _ in range(4):
            markers.fresh("A", "fill")
        search = markers.search(" ".join(random.choices(few, k=40)), ())
        matches += bool(search.sightings)
        bound += false_match_chance(search.comparisons)
    assert bound / 4 < matches <= bound
