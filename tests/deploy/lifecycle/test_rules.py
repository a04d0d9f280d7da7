from datetime import timedelta

import pytest

from deploy.contract import NextZone, UnknownCloudError, Unsupported
from deploy.lifecycle.boot import stage_of
from deploy.lifecycle.search import Search
from diagnosis import has_given_up

ZONES = ["us-central1-a", "us-central1-b", "us-east4-a", "us-east4-c"]
HOUR = timedelta(hours=1)


def test_the_same_error_in_three_zones_ends_the_search_but_three_stock_outs_do_not():
    search = Search(list(ZONES), HOUR)
    for zone in ZONES[:3]:
        search.refused(zone, NextZone(f"{zone} has no such GPU free."))
    assert search.remaining == ["us-east4-c"]

    search = Search(list(ZONES), HOUR)
    for zone in ZONES[:2]:
        search.refused(zone, UnknownCloudError(f"Constraint violated in {zone}."))
    with pytest.raises(UnknownCloudError, match=r"same error in 3 zones.*Constraint violated"):
        search.refused(ZONES[2], UnknownCloudError(f"Constraint violated in {ZONES[2]}."))


def test_each_zone_gets_its_turn_and_the_time_that_one_leaves_goes_to_those_with_a_queue():
    search, turns = Search(ZONES[:3], 3 * HOUR), []
    while search.remaining:
        zone = search.remaining[0]
        turns.append((zone, search.turn / HOUR))
        if zone == ZONES[2]:
            search.refused(zone, Unsupported("Not here."))
        else:
            search.refused(zone, NextZone("Nothing came free."), took=search.turn)
    assert turns == [*((zone, 1) for zone in ZONES[:3]), *((zone, 0.5) for zone in ZONES[:2])]


def test_an_error_that_vllm_only_warns_of_is_no_failure():
    lines = [
        "(APIServer pid=1) WARNING 08-07 23:13:22 [x.py:1] 2 validation errors for OldConfig",
        "(EngineCore pid=9) INFO 08-07 23:13:23 [x.py:1] Starting to load model google/gemma...",
    ]
    assert (has_given_up(lines), stage_of(lines)) == (False, "loading the weights")
    assert has_given_up([*lines, "(EngineCore pid=9) ERROR 08-07 EngineCore failed to start."])
