"""The transitions, with no database and no cloud."""

import ast
from datetime import timedelta
from pathlib import Path

import pytest

from core.origin import Address
from core.units import now
from deploy.backend import Backend
from deploy.contract import Phase, Resource, ServerStatus
from deploy.lease import Lease, Reservation
from deploy.planning.presets import PRESETS
from deploy.server import Duty, Server
from deploy.spec import State
from deploy.traffic import Traffic
from serving.metrics import Load, read_load

SPEC, HOUR = PRESETS["l4"], timedelta(hours=1)
SHORTER = SPEC.model_copy(update={"max_model_len": 8192})


def vm(name, zone=""):
    return Resource(kind=SPEC.kind, name=name, location=zone, project="demo")


def run(server, zone, usd_per_hour=1.0):
    server.try_in(zone)
    status = ServerStatus(resource=server.resource, phase=Phase.RUNNING, generation="g")
    server.grant(status, usd_per_hour, now())


def a_ready_backend(lease=4 * HOUR):
    backend = Backend.new("b1", "l4", SPEC, vm("old"), "U1", Address(), lease=lease)
    run(backend.server, "us-central1-a")
    backend.begin_lease(now())
    backend.come_up(backend.server)
    return backend


def moving(backend, lease=2 * HOUR):
    new = backend.add_server(vm("new"), SPEC)
    new.claim("move")
    backend.reserve("move", Reservation(spec=SPEC, usd_per_hour=2.0, lease=Lease(length=lease)))
    run(new, "us-east4-a", 2.0)
    return new


def hours_left(backend):
    return pytest.approx((backend.lease_ends_at - now()) / HOUR, abs=0.01)


def test_a_hand_over_begins_the_lease_that_the_move_was_allowed():
    backend = a_ready_backend()
    new = moving(backend)
    assert hours_left(backend) == 4
    backend.hand_over([backend.server], [new])
    assert (backend.server, hours_left(backend), backend.lease) == (new, 2, 2 * HOUR)


def test_a_backend_that_is_kept_during_a_move_stays_kept():
    backend = a_ready_backend()
    new = moving(backend)
    backend.keep()
    backend.hand_over([backend.server], [new])
    assert (backend.lease, backend.lease_ends_at) == (None, None)


def test_more_time_for_the_old_server_does_not_undo_a_move_that_keeps_the_new_one():
    backend = a_ready_backend()
    new = moving(backend, lease=None)
    backend.extend_to(now() + 9 * HOUR, 5 * HOUR)
    backend.hand_over([backend.server], [new])
    assert backend.lease_ends_at is None


def test_a_server_that_failed_to_start_and_comes_up_after_all_has_a_lease():
    backend = a_ready_backend()
    backend.server.stop(0.02)
    backend.stop_recovering(backend.server)
    backend.fail(backend.server, usual_lease=HOUR)
    assert backend.server.granted_at is None
    backend.come_up(backend.server)
    assert hours_left(backend) == 4


@pytest.mark.parametrize("lease", [2 * HOUR, None])
def test_an_extension_or_a_first_lease_during_a_move_is_not_undone(lease):
    backend = a_ready_backend(lease)
    new = moving(backend, lease)
    backend.extend_to(now() + 9 * HOUR, 5 * HOUR)
    backend.hand_over([backend.server], [new])
    assert hours_left(backend) == 9


def test_a_move_that_fails_leaves_the_terms_as_they_were():
    backend = a_ready_backend()
    backend.give_up_place(moving(backend, lease=None))
    backend.release("move")
    assert (hours_left(backend), backend.lease, backend.reservation) == (4, 4 * HOUR, None)
    assert (backend.servers, backend.usd_per_hour) == ([backend.server], 1)


def test_an_extension_holds_though_the_zone_takes_a_new_server_back():
    backend = Backend.new("b1", "l4", SPEC, vm("old"), "U1", Address(), lease=HOUR)
    backend.reserve("deploy", Reservation(spec=SPEC, usd_per_hour=1.0, lease=Lease(length=HOUR)))
    for zone in ("us-central1-a", "us-east4-a"):
        backend.give_up_place(backend.server)
        run(backend.server, zone)
        backend.accept(backend.server, now())
        if zone == "us-central1-a":
            backend.extend_to(now() + 9 * HOUR, 8 * HOUR)
    assert hours_left(backend) == 9


def test_a_listing_that_tells_no_generation_does_not_make_a_server_hand_made():
    server = a_ready_backend().server
    server.grant(ServerStatus(resource=server.resource, phase=Phase.RUNNING), 1.0, now())
    assert server.generation == "g"


def test_each_server_has_its_own_rate_and_one_that_is_left_behind_is_an_orphan():
    backend = a_ready_backend()
    new = moving(backend)
    assert backend.usd_per_hour == 3
    backend.release("move")
    assert (new.duty, new.usd_per_hour, backend.usd_per_hour) == (Duty.ORPHAN, 2, 1)


def test_a_restart_beside_a_move_neither_uses_nor_ends_its_reservation():
    backend = a_ready_backend()
    new = moving(backend, lease=None)
    backend.server.claim("restart")
    assert backend.lease_for_a_run("restart") > 3.9 * HOUR
    assert backend.lease_for_a_run("move") is None
    backend.release("restart")
    assert (backend.server.operation_id, new.operation_id) == (None, "move")
    assert backend.reservation


def test_settings_are_numbered_and_in_force_only_once_they_have_come_up():
    backend = a_ready_backend()
    backend.assign(backend.server, SHORTER)
    assert (backend.version, backend.spec, backend.spec_on(backend.server)) == (1, SPEC, SHORTER)
    backend.assign(backend.server, SPEC)
    backend.come_up(backend.server)
    assert (backend.version, len(backend.versions)) == (1, 2)
    backend.assign(backend.server, SHORTER)
    backend.come_up(backend.server)
    assert (backend.version, backend.spec) == (2, SHORTER)


def test_a_kept_server_that_never_came_up_has_a_lease_until_it_does():
    backend = Backend.new("b1", "l4", SPEC, vm("old"), "U1", Address())
    run(backend.server, "us-central1-a")
    backend.fail(backend.server, usual_lease=HOUR)
    assert hours_left(backend) == 1
    backend.come_up(backend.server)
    assert backend.lease_ends_at is None


def test_the_fingerprint_follows_what_a_question_shows_and_not_the_lease():
    backend = a_ready_backend()
    seen = [backend.fingerprint]
    backend.extend_to(now() + 9 * HOUR, HOUR)
    assert backend.fingerprint == seen[0]
    for change in (
        lambda: backend.server.stop(0.02),
        lambda: run(backend.server, "us-central1-a"),
        lambda: backend.server.load("another", 1.0),
        lambda: backend.hand_over([backend.server], [moving(backend)]),
    ):
        change()
        seen.append(backend.fingerprint)
    assert len(set(seen)) == len(seen)


def test_nothing_else_assigns_the_fields_of_a_backend_or_a_server():
    root = Path(__file__).parents[2]
    fields = {*Backend.__table__.columns.keys(), *Server.__table__.columns.keys()}
    assigned = [
        f"{path.relative_to(root)}: {ast.unparse(node)}"
        for package in ("alerts", "bench", "bot", "deploy", "handlers")
        for path in (root / package).rglob("*.py")
        if path not in (root / "deploy" / "backend.py", root / "deploy" / "server.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in fields and ast.unparse(node.value).endswith(("backend", "server", "row"))
    ]
    assert assigned == []


def load(requests, started_at=1, running=0):
    return read_load(
        f"vllm:request_success_total {requests}\nvllm:num_requests_running {running}\n"
        f"process_start_time_seconds {started_at}\n"
    )


def test_an_engine_that_counts_no_requests_has_unknown_traffic_and_not_none():
    assert Traffic().advanced(load(0)).in_words() == "No requests so far"
    assert Traffic().advanced(read_load("process_open_fds 12\n")).in_words() == "Unknown"


def test_an_old_sample_of_traffic_shows_its_age_and_running_requests_are_use():
    assert Traffic(sampled_at=now() - HOUR).in_words() == "No requests so far, as of 1 h ago"
    assert Traffic().advanced(load(0, running=1)).in_words().startswith("In use: 1 running")


def test_our_probes_are_not_use_whichever_instance_answers_them():
    traffic = Traffic()
    for requests, instance in ((1, 1), (1, 2), (2, 2), (2, 1)):
        traffic = traffic.with_own_request().advanced(load(requests, instance))
    assert (traffic.requests, traffic.last_used_at) == (0, None)
    assert traffic.advanced(load(3, 2)).requests == 1


@pytest.mark.parametrize(
    ("probes", "in_flight", "tokens", "callers"),
    [
        (1, 1, 0, 0),
        (1, 1, 1, 0),
        (2, 2, 0, 0),
        (1, 0, 0, 0),
        (0, 1, 0, 1),
        (1, 2, 0, 1),
        # The probe went to an engine that has died since, and a caller's answer is streaming.
        (1, 1, 40, 1),
    ],
)
def test_our_own_probe_in_flight_does_not_make_an_approval_ask_again(
    probes, in_flight, tokens, callers
):
    idle = Load(started_at=1, requests=0, prompt_tokens=0, output_tokens=0)
    asked = Traffic().advanced(idle)
    later = idle.model_copy(update={"running": in_flight, "output_tokens": tokens})
    clicked = asked.with_own_request(probes).advanced(later)
    assert clicked.running == callers
    assert (clicked.fingerprint == asked.fingerprint) == (callers == 0)


def test_an_ended_tpu_is_a_state_of_its_own_that_people_see_as_failed():
    backend = a_ready_backend()
    backend.server.end()
    assert (backend.state, backend.state.shown) == (State.ENDED, State.FAILED)
    assert (backend.usd_per_hour, backend.server.is_down) == (0, True)
